"""Files of several frames, other than DICOM: NIfTI, NRRD, MetaImage, TIFF stacks and animations."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from datamodules.read.depth import UnreadableImage
from datamodules.read.frames import Volume, check_scan_size

NIFTI = ".nii", ".nii.gz"
VOLUME_SUFFIXES = *NIFTI, ".nrrd", ".nhdr", ".mha", ".mhd"
FROM_DICOM_AXES = np.diag([-1.0, -1, 1, 1])  # DICOM and ITK count towards the left and the back


def is_volume_file(path: Path) -> bool:
    return path.name.casefold().endswith(VOLUME_SUFFIXES)


def several_volumes(count: int, what: str = "time points, echoes or channels") -> UnreadableImage:
    return UnreadableImage(f"it is 4-D, with {count:,} {what}; save the one to classify as a 3-D file")


def _as_3d(shape: tuple[int, ...]) -> tuple[int, ...]:
    if (count := int(np.prod(shape[3:]))) > 1:
        raise several_volumes(count)
    check_scan_size(shape)
    return (*shape, 1, 1)[:3]


def _nifti(path: Path) -> Any:
    import nibabel

    return nibabel.load(path, mmap=False)


def _read_nifti(path: Path) -> Volume:
    image = _nifti(path)
    shape = _as_3d(image.shape)
    if image.get_data_dtype().kind not in "uif":
        raise UnreadableImage("it has colour or complex voxels; save it in grey")
    stored = image.dataobj
    is_scaled = (stored.slope, stored.inter) != (1, 0)
    return Volume(np.asarray(stored, np.float32 if is_scaled else None).reshape(shape), image.affine)


def _itk_reader(path: Path) -> Any:
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    path.stat()  # so that an absent file is reported as that
    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _read_with_itk(path: Path) -> Volume:
    import SimpleITK

    reader = _itk_reader(path)
    shape = _as_3d((*(*reader.GetSize(), 1)[: max(3, reader.GetDimension())], reader.GetNumberOfComponents()))
    dimensions, axes = reader.GetDimension(), min(3, reader.GetDimension())
    affine = np.eye(4)
    steps = np.reshape(reader.GetDirection(), (dimensions, dimensions)) * reader.GetSpacing()
    affine[:axes, :axes] = steps[:axes, :axes]
    return Volume(SimpleITK.GetArrayFromImage(reader.Execute()).T.reshape(shape), FROM_DICOM_AXES @ affine)


def read_volume(path: Path) -> Volume:
    return _read_nifti(path) if path.name.casefold().endswith(NIFTI) else _read_with_itk(path)


def volume_shape(path: Path) -> tuple[int, ...]:
    """From the header alone."""
    return tuple(_nifti(path).shape if path.name.casefold().endswith(NIFTI) else _itk_reader(path).GetSize())


def read_tiff_stack(path: Path) -> np.ndarray:
    """[pages, height, width] or [pages, height, width, 3]."""
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        first, series = tiff.pages.first, tiff.series[0]
        counts = [size for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YXS" and size > 1]
        if len(counts) > 1:
            raise several_volumes(min(counts))
        if first.photometric not in (0, 1, 2, 6) or first.samplesperpixel == 2:
            raise UnreadableImage("a TIFF stack must be grey or RGB; convert it")
        pages = [page for page in tiff.pages if page.shape == first.shape]
        check_scan_size((len(pages), *first.shape), len(pages))
        stack = tiff.asarray(key=[page.index for page in pages]).reshape(-1, *first.shape)  # type: ignore[misc]
        stack = np.moveaxis(stack, 1, -1) if first.axes[0] == "S" else stack
        stack = stack.reshape(-1, first.imagelength, first.imagewidth, first.samplesperpixel)[..., :3]
        stack = stack.astype(np.uint8) * 255 if stack.dtype == bool else stack
        stack = stack.max() - stack if first.photometric == 0 else stack
        return stack[..., 0] if stack.shape[-1] == 1 else stack


def read_animation(path: Path) -> np.ndarray:
    """uint8 [frames, height, width, 3], from a GIF, a PNG or a WebP."""
    with Image.open(path, formats=["GIF", "PNG", "WEBP"]) as animation:
        count = getattr(animation, "n_frames", 1)
        check_scan_size((count, *animation.size, 3), count)
        return np.stack([np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(animation)])
