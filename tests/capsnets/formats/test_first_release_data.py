"""Under an upgraded run's options, a data set has the samples, pixels and split that the first release gave it."""

import numpy as np
from PIL import Image

from capsnets.formats.upgrade import upgrade_config
from tests.datamodules.read.test_images import dicom, png
from tests.helpers import load_folder, patch_picture

EARLIER = {key: value for key, value in upgrade_config({"data": {}})["data"].items() if key != "augment"}


def write_folders(root):
    """It has all that is now read otherwise: masks, near copies, two depths, patients, spellings and a volume."""
    rng = np.random.default_rng(0)
    for name in "ill", "Well", "well":
        (root / name).mkdir(parents=True)
        (root / name / "volume.nii.gz").touch()
        for index in range(5):
            pixels = patch_picture(rng, 0)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
            Image.fromarray(pixels // 2).save(root / name / f"{index}-darker.png")
            Image.fromarray(pixels > 60).save(root / name / f"{index}_mask.png")
            png(patch_picture(rng, 1).astype(np.uint16) * 4 ** (index % 3))(root / name / f"{index}-deep.png")
            dicom(patch_picture(rng, 2), PatientID=name, PresentationLUTShape="INVERSE")(root / name / f"{index}.dcm")
    return root


def write_table(root):
    names = [f"{name}/{index}.png" for name in ("ill", "Well", "well") for index in range(5)]
    rows = [f"{name},{['NA', 'a|b', 'a'][row % 3]},L{row // 2},test" for row, name in enumerate(names)]
    (root / "labels.csv").write_text("\n".join(["path,label,lesion_id,set", *rows]))
    return root


def test_fingerprints_are_those_that_the_first_release_computed(tmp_path):
    assert load_folder(write_folders(tmp_path), **EARLIER).split().fingerprint == "7b50239d4bf78602"
    assert load_folder(write_table(tmp_path), **EARLIER).split().fingerprint == "754693112f3f1099"
