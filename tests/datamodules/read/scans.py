"""Made-up scans, and ways to store them. This module imports nothing of the package."""

import nibabel
import numpy as np
import pydicom
from pydicom import uid

AXIAL, SAGITTAL = [1, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, -1]


def head(seed=0, shape=(24, 24, 8)):
    """Returns texture from 0.2 to 1 in an ellipsoid, with zeros around it."""
    inside = sum(np.square(np.meshgrid(*[np.linspace(-1, 1, side) for side in shape], indexing="ij"))) < 0.9
    return inside * (0.2 + 0.8 * np.random.default_rng(seed).random(shape))


def ct(seed=0, around=-1000, shape=(24, 24, 8)):
    """Returns Hounsfield units, with 40 in the middle."""
    voxels = around + np.random.default_rng(seed).integers(0, 60, shape)
    voxels[6:18, 6:18, 2:6] = 40
    return voxels.astype(np.int16)


def nifti(path, voxels, spacing=(1, 1, 4), affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    affine = np.diag([*spacing, 1.0]) if affine is None else affine
    nibabel.save(nibabel.Nifti1Image(voxels.astype("f4") if voxels.dtype == float else voxels, affine), path)
    return path


def dataset(**attributes):
    data = pydicom.Dataset()
    data.update(attributes)
    return data


# A unit of its stored values is an SUV of 0.01, one half-life after the injection.
PET = {"Modality": "PT", "Units": "BQML", "DecayCorrection": "START", "PatientWeight": 50, "SeriesTime": "110000"}
PET |= {"RescaleSlope": 20, "RescaleIntercept": 0}
PET["RadiopharmaceuticalInformationSequence"] = [
    dataset(RadionuclideTotalDose=2e8, RadionuclideHalfLife=3600, RadiopharmaceuticalStartTime="100000")
]


def dicom(path, pixels, photometric="MONOCHROME2", **attributes):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = dataset(SOPClassUID=uid.MRImageStorage)
    data.set_pixel_data(np.ascontiguousarray(pixels), photometric, 8 * pixels.itemsize)
    data.update(attributes)
    data.save_as(path, enforce_file_format=True)
    return path


def series(folder, slices, orientation=AXIAL, step=4, **attributes):
    normal = np.cross(orientation[:3], orientation[3:])
    ids = {"SeriesInstanceUID": uid.generate_uid(entropy_srcs=[str(folder)]), "PatientID": folder.name}
    return [
        dicom(
            folder / f"{at}.dcm",
            pixels,
            **ids | attributes,
            ImageOrientationPatient=orientation,
            ImagePositionPatient=(at * step * normal).tolist(),
        )
        for at, pixels in enumerate(slices)
    ]


def frame_groups(**per_frame):
    """Each argument names a functional group, and holds its attributes for each frame."""
    rows = zip(*per_frame.values(), strict=True)
    return [dataset(**{name: [dataset(**item)] for name, item in zip(per_frame, row, strict=True)}) for row in rows]
