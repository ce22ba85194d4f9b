"""Files that hold one volume, other than DICOM: NIfTI, Analyze, NRRD, MetaImage and NumPy arrays."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.read.depth import UnreadableImage
from datamodules.read.frames import Stack, Volume, check_scan_size
from datamodules.read.storage import (
    META_IMAGE,
    NRRD,
    PAIRS,
    has_suffix,
    open_unpacked,
    partner,
    require_voxels,
    storage_of,
    whole_content,
)

NIFTI, ARRAY = (".nii", ".nii.gz"), (".npy",)
VOLUME_SUFFIXES = *NIFTI, *NRRD, *META_IMAGE, *PAIRS, *ARRAY
FROM_DICOM_AXES = np.diag([-1.0, -1, 1, 1])  # DICOM and ITK count towards the left and the back
_LEAST_SIDE = 8  # of an array that is a scan, and not a table of numbers


def is_volume_file(path: Path) -> bool:
    """Some DICOM files end in .img too, and they have no header beside them."""
    return has_suffix(path, VOLUME_SUFFIXES) and not (has_suffix(path, (".img",)) and not partner(path, ".hdr"))


def several_volumes(count: int, what: str = "time points, echoes or channels") -> UnreadableImage:
    return UnreadableImage(f"it is 4-D, with {count:,} {what}; save the one to classify as a 3-D file")


def _as_3d(shape: tuple[int, ...]) -> tuple[int, ...]:
    if (count := math.prod(shape[3:])) > 1:
        raise several_volumes(count)
    check_scan_size(shape)
    return (*shape, 1, 1)[:3]


def _nifti(path: Path) -> tuple[Any, Path]:
    """Returns nibabel's image, of which only the header is read, and the file that holds its voxels."""
    import nibabel

    if has_suffix(path, NIFTI):
        files, kinds = {"image": path}, [nibabel.Nifti1Image, nibabel.Nifti2Image]
    else:
        path.stat()  # so that an absent file is reported as that
        found = {"header": partner(path, ".hdr"), "image": partner(path, ".img"), "mat": partner(path, ".mat")}
        if not (found["header"] and found["image"]):
            raise UnreadableImage("one file of its pair of .hdr and .img is missing; put both in one folder")
        files = {role: file for role, file in found.items() if file}
        kinds = [nibabel.Nifti1Pair, nibabel.Nifti2Pair, nibabel.Spm2AnalyzeImage]  # type: ignore[list-item]
    with ExitStack() as stack:
        streams: dict[str, Any] = {role: stack.enter_context(open_unpacked(file)) for role, file in files.items()}
        header = streams.get("header", streams["image"])
        start = header.read(540)
        header.seek(0)
        if not (kind := next((kind for kind in kinds if kind.header_class.may_contain_header(start)), None)):
            raise UnreadableImage("it has no NIfTI or Analyze header, so it is damaged or misnamed; export it again")
        file_map = kind.make_file_map({"mat": str(path.with_suffix(".mat"))} | streams)
        return kind.from_file_map(file_map, mmap=False), files["image"]


def _read_nifti(path: Path) -> Volume:
    from nibabel.volumeutils import apply_read_scaling

    image, file = _nifti(path)
    shape, stored, header = _as_3d(image.shape), image.dataobj, image.header
    if stored.dtype.kind not in "uif":
        raise UnreadableImage("it has colour or complex voxels; save it in grey")
    content = whole_content(file, stored.offset + math.prod(shape) * stored.dtype.itemsize)
    voxels = np.frombuffer(content, stored.dtype, offset=stored.offset).reshape(shape, order="F")
    if (stored.slope, stored.inter) != (1, 0):
        voxels = apply_read_scaling(voxels, np.float64(stored.slope), np.float64(stored.inter)).astype(np.float32)
    if "sform_code" not in header:
        return Volume(voxels, image.affine, is_oriented=partner(path, ".mat") is not None)
    if header["sform_code"] or header["qform_code"]:
        return Volume(voxels, image.affine, slice_axis=header.get_dim_info()[2])
    # nibabel would turn it upside down beside the copies that ITK's tools make of it.
    return Volume(voxels, FROM_DICOM_AXES @ np.diag(np.abs(np.diag(image.affine))), is_oriented=False)


def nibabel_affine(path: Path) -> np.ndarray:
    return np.asarray(_nifti(path)[0].affine)


def _itk_reader(path: Path) -> Any:
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    if not all(file.is_file() for file in storage_of(path).files):
        raise UnreadableImage("the file that holds its voxels is missing; put it beside the header")
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if has_suffix(path, META_IMAGE) else "NrrdImageIO")  # It knows only lower case.
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _read_with_itk(path: Path) -> Volume:
    import SimpleITK

    reader = _itk_reader(path)
    shape = _as_3d((*(*reader.GetSize(), 1)[: max(3, reader.GetDimension())], reader.GetNumberOfComponents()))
    itemsize = SimpleITK.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
    require_voxels(storage_of(path), math.prod(shape), itemsize)
    dimensions, axes = reader.GetDimension(), min(3, reader.GetDimension())
    affine = np.eye(4)
    steps = np.reshape(reader.GetDirection(), (dimensions, dimensions)) * reader.GetSpacing()
    affine[:axes, :axes] = steps[:axes, :axes]
    return Volume(SimpleITK.GetArrayFromImage(reader.Execute()).T.reshape(shape), FROM_DICOM_AXES @ affine)


def _mapped_pages(path: Path) -> np.ndarray:
    """An array does not say which axis counts its slices. It is the last if only the first two sides are alike."""
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    if array.ndim == 4 and 1 in (array.shape[0], array.shape[3]):
        array = array[0] if array.shape[0] == 1 else array[..., 0]
    if array.dtype.kind not in "uifb" or array.ndim < 3:
        raise UnreadableImage("it is not a 3-D array of numbers; save a picture as PNG or TIFF")
    if array.ndim > 3 and array.shape[3:] != (3,):
        raise several_volumes(min(array.shape))
    check_scan_size(array.shape)
    if array.ndim == 4:
        return array
    first, second, last = array.shape
    if last == 3 and array.dtype == np.uint8:  # one picture in colour
        return array[None]
    has_slices_last = first == second != last or 3 * last <= min(first, second)
    return np.moveaxis(array, 2, 0) if has_slices_last else array


def read_array(path: Path) -> Stack:
    pages = np.array(_mapped_pages(path))
    return Stack(pages.astype(np.uint8) if pages.dtype == bool else pages)


def is_scan_array(path: Path) -> bool:
    """Labels and features are saved as .npy too. A damaged file counts as a scan, so that it is reported."""
    try:
        with path.open("rb") as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(file)
    except Exception:  # numpy raises all kinds on a damaged header
        return True
    return dtype.kind in "uifb" and len(shape) >= 3 and sorted(shape)[-2] >= _LEAST_SIDE


def read_volume(path: Path) -> Volume:
    """Returns the voxels as they are stored, with no grey scale."""
    if has_suffix(path, ARRAY):
        if (stack := read_array(path)).pages.ndim > 3:
            raise UnreadableImage("it has colour voxels; save it in grey")
        return stack.as_volume()
    return _read_nifti(path) if has_suffix(path, NIFTI + PAIRS) else _read_with_itk(path)


def volume_shape(path: Path) -> tuple[int, ...]:
    """Only the header is read."""
    if has_suffix(path, ARRAY):
        return _mapped_pages(path).shape[2::-1]
    return tuple(_nifti(path)[0].shape if has_suffix(path, NIFTI + PAIRS) else _itk_reader(path).GetSize())
