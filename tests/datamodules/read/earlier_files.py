"""Files that today's reader shows otherwise than an earlier release did, and digests of what a reader shows."""

import hashlib

import nibabel
import numpy as np
import SimpleITK
import tifffile
from PIL import Image

from tests.datamodules.read.scans import AXIAL, PET, SAGITTAL, ct, dicom, frame_groups, head, nifti, series


def write_files(root):
    """Returns each scan's path, with the files of its series."""
    mri, pages = (9000 * head()).astype(np.int16), ct().T
    undershoot, hot = mri.copy(), (1000 * head()[..., 4]).astype(np.uint16)
    undershoot[0, 0, :4], hot[3, 3] = -950, 65535
    nifti(root / "undershoot.nii.gz", undershoot)
    nifti(root / "airless.nii", ct(around=-850))
    nifti(root / "offset.nii", ct() + 1024)
    nifti(root / "nan.nii", np.where(mri, mri, np.nan))
    nifti(root / "thin.nii", (200 * head(shape=(12, 24, 24))).astype(np.uint8), (1, 1, 1))
    nifti(root / "cube.nii", head(shape=(28, 28, 28)), (1, 1, 1))
    nibabel.save(nibabel.Nifti1Image(mri, None), root / "unoriented.nii")
    nibabel.save(nibabel.Nifti1Image(777.7 * head() - 3, np.eye(4), dtype=np.int16), root / "scaled.nii")
    nibabel.save(nibabel.AnalyzeImage(mri, np.eye(4)), root / "pair.img")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(mri.T), root / "itk.mha", useCompression=True)
    tifffile.imwrite(root / "hot.tif", hot)
    tifffile.imwrite(root / "signed.tif", pages[3])
    tifffile.imwrite(root / "nan.tif", np.where(hot, hot, np.nan).astype(np.float32))
    tifffile.imwrite(root / "stack.tif", undershoot.T)
    tifffile.imwrite(root / "stains.tif", mri.T[3:6].astype(np.uint16), imagej=True, metadata={"axes": "CYX"})
    tifffile.imwrite(root / "one directory.tif", mri.T.astype(np.uint16), imagej=True, truncate=True)
    first, *others = (Image.fromarray((page // 40).astype(np.uint8)) for page in mri.T[2:5])
    first.save(root / "clip.png", save_all=True, append_images=others)
    dicom(root / "oblong.dcm", hot, PixelSpacing=[2, 1], PresentationLUTShape="INVERSE")
    shown = {"WindowCenter": 40, "WindowWidth": 400, "PixelPaddingValue": 0, "PixelSpacing": [1, 2]}
    dicom(root / "clip.dcm", mri.T, "MONOCHROME1", RescaleSlope=0.3, RescaleIntercept=-7, **shown)
    groups = frame_groups(
        PlanePositionSequence=[{"ImagePositionPatient": [0, 0, -3 * at]} for at in range(8)],
        PlaneOrientationSequence=[{"ImageOrientationPatient": AXIAL}] * 8,
        PixelValueTransformationSequence=[{"RescaleSlope": 1 + at / 7, "RescaleIntercept": 0} for at in range(8)],
    )
    dicom(root / "enhanced.dcm", mri.T, PerFrameFunctionalGroupsSequence=groups, PresentationLUTShape="INVERSE")
    nifti(root / "long.nii", ct(shape=(24, 24, 100)) * (np.arange(100) > 9), (1, 1, 2))
    nifti(root / "pet.nii", head() + 15 * (ct() == 40))
    dicom(root / "pet.dcm", hot, **PET)
    scans = {path.name: (path, ()) for path in sorted(root.iterdir()) if path.suffix != ".hdr"}
    for name, files in {
        "ct": series(root / "ct", pages, Modality="CT", RescaleSlope=1, RescaleIntercept=0, **shown),
        "sagittal": series(root / "sagittal", (900 * head(shape=(70, 72, 72))).astype(np.int16), SAGITTAL, 1),
        "twice": series(root / "twice", mri.T) * 2,
    }.items():
        scans[name] = files[0], files
    return scans


def digest(reader, path, files):
    try:
        scan = reader.scan(path, files)
    except ValueError:
        return "refused"
    content = repr((scan.picture.size, scan.bits, scan.needed_bits)).encode() + scan.picture.tobytes()
    for frame in scan.frames:
        content += repr((frame.pixels.shape, *map(float, frame[1:6]))).encode() + frame.pixels.tobytes()
    return hashlib.sha256(content).hexdigest()[:8]
