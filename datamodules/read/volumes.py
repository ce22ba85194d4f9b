"""Files that hold one volume, other than DICOM: NIfTI, Analyze, NRRD, MetaImage and NumPy arrays."""

import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.read.cache import state_of
from datamodules.read.depth import UnreadableImage
from datamodules.read.frames import FROM_DICOM_AXES, Stack, Volume, check_scan_size
from datamodules.read.storage import (
    META_IMAGE,
    NRRD,
    PAIRS,
    companions,
    has_suffix,
    open_unpacked,
    partner,
    require_voxels,
    storage_of,
    whole_content,
)

NIFTI, ARRAY = (".nii", ".nii.gz"), (".npy",)
VOLUME_SUFFIXES = *NIFTI, *NRRD, *META_IMAGE, *PAIRS, *ARRAY
MOST_CHANNELS = 8  # A longer fourth axis is time, or the directions of diffusion.
_LEAST_SIDE = 8  # of an array that is a scan, and not a table of numbers


def is_volume_file(path: Path) -> bool:
    """Some DICOM files end in .img too, and they have no header beside them."""
    return has_suffix(path, VOLUME_SUFFIXES) and not (has_suffix(path, (".img",)) and not partner(path, ".hdr"))


def several_volumes(count: int, what: str = "time points, echoes or channels") -> UnreadableImage:
    return UnreadableImage(f"it is 4-D, with {count:,} {what}; save the one to classify as a 3-D file")


def _as_4d(shape: tuple[int, ...], has_channels: bool) -> tuple[int, ...]:
    if (count := math.prod(shape[3:])) > (MOST_CHANNELS if has_channels else 1):
        raise several_volumes(count)
    check_scan_size(shape)
    return *(*shape, 1, 1)[:3], count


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


def _read_nifti(path: Path, has_channels: bool) -> Volume:
    from nibabel.volumeutils import apply_read_scaling

    image, file = _nifti(path)
    shape, stored, header = _as_4d(image.shape, has_channels), image.dataobj, image.header
    if stored.dtype.kind not in "uif":
        raise UnreadableImage("it has colour or complex voxels; save it in grey")
    content = whole_content(file, stored.offset + math.prod(shape) * stored.dtype.itemsize)
    voxels = np.frombuffer(content, stored.dtype, offset=stored.offset).reshape(shape, order="F")
    if (stored.slope, stored.inter) != (1, 0):
        voxels = apply_read_scaling(voxels, np.float64(stored.slope), np.float64(stored.inter)).astype(np.float32)
    if "sform_code" not in header:
        return Volume(voxels, image.affine, is_oriented=partner(path, ".mat") is not None)
    if header["sform_code"] or header["qform_code"]:
        return Volume(voxels, image.affine, slice_axis=header.get_dim_info()[2], header=header)
    # nibabel would turn it upside down beside the copies that ITK's tools make of it.
    affine = FROM_DICOM_AXES @ np.diag(np.abs(np.diag(image.affine)))
    return Volume(voxels, affine, is_oriented=False, header=header)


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


def _itk_shape(reader: Any) -> tuple[int, ...]:
    return *(*reader.GetSize(), 1)[: max(3, reader.GetDimension())], reader.GetNumberOfComponents()


def _read_with_itk(path: Path, has_channels: bool) -> Volume:
    import SimpleITK

    reader = _itk_reader(path)
    shape = _as_4d(_itk_shape(reader), has_channels)
    itemsize = SimpleITK.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
    require_voxels(storage_of(path), math.prod(shape), itemsize)
    dimensions, axes = reader.GetDimension(), min(3, reader.GetDimension())
    affine = np.eye(4)
    steps = np.reshape(reader.GetDirection(), (dimensions, dimensions)) * reader.GetSpacing()
    affine[:axes, :axes] = steps[:axes, :axes]
    affine[:axes, 3] = reader.GetOrigin()[:axes]
    voxels = SimpleITK.GetArrayFromImage(reader.Execute()).T
    voxels = np.moveaxis(voxels, 0, -1) if reader.GetNumberOfComponents() > 1 else voxels
    return Volume(voxels.reshape(shape, order="F"), FROM_DICOM_AXES @ affine)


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


def _read_channels(path: Path, has_channels: bool) -> Volume:
    """Returns a volume whose voxels have a fourth axis."""
    return (_read_nifti if has_suffix(path, NIFTI + PAIRS) else _read_with_itk)(path, has_channels)


_unpacked: dict[str, Volume] = {}  # A file's channels are asked for in turn, and it is kept until the last.


def _channel(path: Path, channel: int) -> Volume:
    state = state_of([path, *companions(path)])
    volume = _unpacked.pop(state, None) or _read_channels(path, True)
    _unpacked.clear()
    if channel >= (count := volume.voxels.shape[3]):
        raise UnreadableImage(f"it has {count} of the {channel + 1} channels that are needed; export all sequences")
    if channel < count - 1:
        _unpacked[state] = volume
    return replace(volume, voxels=volume.voxels[..., channel])


def read_volume(path: Path, channel: int | None = None) -> Volume:
    """Returns the voxels as they are stored, with no grey scale. `channel` counts along a fourth axis."""
    if has_suffix(path, ARRAY):
        if (stack := read_array(path)).pages.ndim > 3:
            raise UnreadableImage("it has colour voxels; save it in grey")
        return stack.as_volume()
    if channel is not None:
        return _channel(path, channel)
    volume = _read_channels(path, False)
    return replace(volume, voxels=volume.voxels[..., 0])


def volume_count(path: Path) -> int:
    """Returns the length of a file's fourth axis. It is 1 where reading has a fault to report."""
    try:
        if has_suffix(path, ARRAY) or not is_volume_file(path):
            return 1
        shape = _nifti(path)[0].shape if has_suffix(path, NIFTI + PAIRS) else _itk_shape(_itk_reader(path))
    except Exception:  # The libraries raise all kinds on a damaged header.
        return 1
    return math.prod(shape[3:])


def channel_count(path: Path) -> int:
    """Returns the number of sequences along a file's fourth axis."""
    return count if (count := volume_count(path)) <= MOST_CHANNELS else 1


def volume_shape(path: Path) -> tuple[int, ...]:
    """Only the header is read."""
    if has_suffix(path, ARRAY):
        return _mapped_pages(path).shape[2::-1]
    return tuple(_nifti(path)[0].shape if has_suffix(path, NIFTI + PAIRS) else _itk_reader(path).GetSize())
