"""DICOM as a viewer shows it, a set's guessed depth, and patients as opaque groups."""

import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid

from datamodules import DataOptions, ImageDataModule, read_image
from datamodules.discover.contents import list_samples, survey
from datamodules.discover.groups.finding import describe_groups
from datamodules.earlier.readers import reader_for
from datamodules.tables import left_out_table, row_table
from tests.datamodules.read.test_images import dicom, png
from tests.helpers import load_folder, patch_picture

HOUNSFIELD = np.array([-1000, 0, 60, 700])
CT = {"SOPClassUID": uid.CTImageStorage, "RescaleSlope": 1}
RESCALE = {"RescaleSlope": 1, "RescaleIntercept": -1024}
WINDOW = {"WindowCenter": 40, "WindowWidth": 400}


def bands(values, dtype=np.uint16):
    return np.array(values).repeat(8)[None].repeat(32, 0).astype(dtype)


def sequence(**attributes):
    item = pydicom.Dataset()
    item.update(attributes)
    return [item]


def lookup(entries, bits):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries), 0, bits])
    item.add_new("LUTData", "US", entries)
    return [item]


def padded(values, padding):
    pixels = bands(values, np.int16)
    pixels[0, 0] = padding
    return pixels


GROUPS = sequence(PixelValueTransformationSequence=sequence(**RESCALE), FrameVOILUTSequence=sequence(**WINDOW))
BYTES = [16, 64, 128, 240]
TWELVE_BITS = bands([256, 1024, 2048, 3840])
FORMS = {
    "unsigned CT": (dicom(bands(HOUNSFIELD + 1024), 12, RescaleIntercept=-1024, **CT), [1, 64, 68, 107]),
    "signed CT": (dicom(bands(HOUNSFIELD, np.int16), RescaleIntercept=0, **CT), [1, 64, 68, 107]),
    "padded CT": (
        dicom(padded(HOUNSFIELD, -32768), RescaleIntercept=0, PixelPaddingValue=-32768, **CT),
        [1, 64, 68, 107],
    ),
    "padded stretch": (dicom(padded([-100, -49, 2, 155], -2000), PixelPaddingValue=-2000), [0, 51, 102, 255]),
    "classic": (dicom(bands(HOUNSFIELD + 1024), 12, **RESCALE, **WINDOW), [0, 102, 141, 255]),
    "enhanced": (dicom(bands(HOUNSFIELD + 1024), 12, SharedFunctionalGroupsSequence=GROUPS), [0, 102, 141, 255]),
    "per frame": (dicom(bands(HOUNSFIELD + 1024), 12, PerFrameFunctionalGroupsSequence=GROUPS), [0, 102, 141, 255]),
    "inverse": (dicom(TWELVE_BITS, 12, PresentationLUTShape="INVERSE"), [239, 191, 127, 16]),
    "inverse once": (dicom(TWELVE_BITS, 12, "MONOCHROME1", PresentationLUTShape="INVERSE"), [239, 191, 127, 16]),
    "8-bit VOI table": (dicom(TWELVE_BITS, 12, VOILUTSequence=lookup([i // 16 for i in range(4096)], 8)), BYTES),
    "angiogram": (
        dicom(bands(BYTES, np.uint8), Modality="XA", ModalityLUTSequence=lookup([i**2 for i in range(256)], 16)),
        BYTES,
    ),
    "high throughput": (
        dicom(
            bands(BYTES, np.uint8),
            syntax=uid.HTJ2KLossless,
            encode=lambda x: imagecodecs.htj2k_encode(x, reversible=True),
        ),
        BYTES,
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_greys_are_a_viewers(tmp_path, name):
    write, greys = FORMS[name]
    write(tmp_path / "scan.dcm")
    assert read_image(tmp_path / "scan.dcm")[0, 16, 4::8].tolist() == greys


def test_a_checkpoint_of_format_1_reads_as_it_was_trained(tmp_path):
    FORMS["inverse"][0](tmp_path / "scan.dcm")
    reader = reader_for(DataOptions(read_as=1))
    assert reader.read(tmp_path / "scan.dcm", 32, 1)[0, 16, 4::8].tolist() == [16, 64, 128, 239]


def test_pydicoms_own_awkward_files():
    folder = Path(pydicom.__file__).parent / "data/test_files"
    assert read_image(folder / "GDCMJ2K_TextGBR.dcm", channels=3).float().std() > 5
    first, second = (read_image(folder / name).float() for name in ("JPGExtended.dcm", "JPEG2000.dcm"))
    assert (first - second).abs().mean() < 0.2 * first.mean()


@pytest.mark.parametrize("dark", ["a/0.png", "b/5.png"])
def test_one_depth_is_guessed_for_a_set_and_kept_for_new_scans(tmp_path, dark):
    root, rng = tmp_path / "set", np.random.default_rng(0)
    for name in "ab":
        (root / name).mkdir(parents=True)
        for index in range(6):
            png(rng.integers(4096, size=(16, 16), dtype=np.uint16))(root / name / f"{index}.png")
    png(np.full((16, 16), 1000, np.uint16))(root / dark)
    data = load_folder(root)
    assert data.read().pictures.images[data.read().paths.index(root / dark)].max() == 62
    assert data.read().reader.guessed_depth == 12
    new = shutil.copy(root / dark, tmp_path)
    assert data.read().reader.read(new, 32, 1).max() == 62


def write_patients(root, patient_of, tags_of=lambda index: {}):
    rng = np.random.default_rng(0)
    for index in range(48):
        folder = root / "ab"[index // 24]
        folder.mkdir(parents=True, exist_ok=True)
        dicom(patch_picture(rng, 0), PatientID=patient_of(index), **tags_of(index))(folder / f"{index}.dcm")
    return root


def test_patient_ids_are_groups_and_reach_no_output(tmp_path, caplog):
    caplog.set_level("INFO")
    root = write_patients(tmp_path / "set", lambda index: f"SECRET-{index // 3}")
    data = load_folder(root, cache_dir=tmp_path / "cache")
    table = row_table(data.split())
    assert table["group"].factorize()[0].tolist() == [index // 3 for index in range(48)]
    assert table.groupby("group")["split"].nunique().max() == 1
    cached = b"".join(path.read_bytes() for path in (tmp_path / "cache").rglob("*.*"))
    assert b"SECRET" not in f"{table.to_csv()} {data.read().reader} {caplog.text}".encode() + cached
    (root / "a/0.dcm").unlink()
    moved = root.rename(tmp_path / "moved")
    assert row_table(load_folder(moved).split())["group"].tolist() == table["group"].tolist()[1:]
    assert set(row_table(load_folder(moved, dicom_groups=False).split())["group"]) == {""}


@pytest.mark.parametrize(
    ("patient", "study", "size", "said"),
    [("anonymous", 4, 4, "StudyInstanceUID"), ("", 4, 4, "StudyInstanceUID"), ("0", 48, 2, "SeriesInstanceUID")],
)
def test_studies_and_series_stand_in_for_a_missing_patient(tmp_path, patient, study, size, said):
    def uids(index):
        return {"StudyInstanceUID": f"1.2.{index // study}", "SeriesInstanceUID": f"1.3.{index // 2}"}

    data = load_folder(write_patients(tmp_path, lambda index: patient, uids))
    assert row_table(data.split())["group"].factorize()[0].tolist() == [index // size for index in range(48)]
    assert f"grouped by DICOM's {said}:" in describe_groups(data.read(), with_example=False)
    row_table(data.split()).assign(group="").to_csv(tmp_path / "splits.csv", index=False)
    assert set(row_table(load_folder(tmp_path, csv="splits.csv").split())["group"]) == {""}  # it is taken word for word


def test_one_id_for_all_is_no_group(tmp_path):
    data = load_folder(write_patients(tmp_path, lambda index: "anonymous"))
    assert set(row_table(data.split())["group"]) == {""}
    assert describe_groups(data.read(), with_example=True).startswith("No patient ids were found")


def write_export(folder, number, rng):
    """Two scans, and what a PACS puts beside them."""
    folder.mkdir(parents=True)
    scan = {"SOPClassUID": uid.CTImageStorage}
    capture = {"SOPClassUID": uid.SecondaryCaptureImageStorage}
    for name, tags in {
        "IM1": scan,
        "IM2": scan | {"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"]},
        "IM3": scan | {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        "IM4": scan | {"SeriesDescription": "AAHead_Scout"},
        "IM5": capture,
        "IM6": {"SOPClassUID": uid.EncapsulatedPDFStorage},
        "IM7": {"SOPClassUID": uid.SegmentationStorage},
    }.items():
        dicom(patch_picture(rng, 0), PatientID=f"{number}", StudyInstanceUID=f"1.2.{number}", **tags)(folder / name)


def test_reports_scouts_and_screenshots_are_not_samples(tmp_path, caplog):
    caplog.set_level("INFO")
    rng = np.random.default_rng(0)
    for number in range(4):
        write_export(tmp_path / "ab"[number % 2] / f"export{number}", number, rng)
    scans = sorted(tmp_path.rglob("IM[12]"))
    assert list_samples(survey(tmp_path)) == scans
    assert "8 scout views, 4 screenshots, 4 DICOM objects that are not images, 4 masks" in caplog.text
    (tmp_path / "scouts").mkdir()
    kept = Path(shutil.copy(tmp_path / "a/export0/IM3", tmp_path / "scouts"))
    data = ImageDataModule(DataOptions(name="folder", root=tmp_path))
    assert data.read().paths == [*scans, kept]  # a class of nothing else is meant
    counts = left_out_table(data.read())["reason"].value_counts().to_dict()
    assert counts == {"scout view": 8, "screenshot": 4, "not an image": 4, "mask": 4}


def test_a_row_about_one_side_labels_the_images_of_that_side(tmp_path):
    rng = np.random.default_rng(0)
    for patient in range(6):
        (tmp_path / f"K{patient}").mkdir()
        for index, side in enumerate("RL"):
            dicom(patch_picture(rng, 0), Laterality=side)(tmp_path / f"K{patient}/{index}.dcm")
    rows = ["K0,Right,torn", "K0,Left,whole", *(f"K{p},{['Left', 'Right'][p % 2]},whole" for p in range(1, 6))]
    (tmp_path / "knees.csv").write_text("\n".join(["Nummer,Knie,diagnosis", *rows]))
    table = row_table(ImageDataModule(DataOptions(name="folder", root=tmp_path)).read())
    found = [(path[-8:], label, group) for path, label, group in table[["path", "label", "group"]].to_numpy()]
    assert found[:2] == [("K0/0.dcm", "torn", "K0"), ("K0/1.dcm", "whole", "K0")]
    assert found[2:] == [(f"K{p}/{1 - p % 2}.dcm", "whole", f"K{p}") for p in range(1, 6)]
