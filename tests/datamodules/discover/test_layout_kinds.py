"""Class levels, formats of tables, stale paths and files that are no samples."""

import bz2
import gzip
import json
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest
import tifffile

from datamodules import ImageDataModule, UnreadableImage, read_image
from datamodules.discover.contents import list_samples, survey
from datamodules.tables import row_table
from tests.datamodules.discover.test_layouts import (
    column,
    in_test,
    left_out,
    read,
    refusal,
    write_images,
    write_lines,
    write_masks,
)


@pytest.mark.parametrize(
    ("pattern", "classes"),
    [
        ("slide{p}/{c}/{i}.png", ["stroma", "tumour"]),
        ("{p}/tiles/{c}/{i}.png", ["0", "1"]),
        ("hospital_{site}/{c}/{p}-{i}.png", ["benign", "malignant"]),
        ("{town}/{c}/{p}-{i}.png", ["normal", "fracture"]),
        ("{c}/{town}/{p}-{i}.png", ["normal", "fracture"]),
        ("{c}/{p}/{i}.png", ["cat", "dog"]),
        ("{c}/{i}/{p}.png", ["cat", "dog"]),
        ("P{p}/{c}/{i}.png", ["cat", "dog"]),
        ("Pets-v2/{c}/{p}-{i}.png", ["cat", "dog"]),
        ("{c}/{site}0X/{p}-{i}.png", ["cat", "dog"]),
    ],
)
def test_the_classes_are_the_level_whose_names_recur(tmp_path, pattern, classes):
    expected = {
        pattern.format(p=p, c=c, i=i, site=p % 2 + 1, town=["Oslo", "Lima"][p % 2]): c
        for p in range(410, 416)
        for c in classes
        for i in range(2)
    }
    write_images(tmp_path, expected)
    assert column(read(tmp_path)) == expected


def test_two_levels_that_could_be_the_classes_stop_the_run(tmp_path):
    write_images(tmp_path, [f"train/{a}/{b}/{i}.png" for a in ("oak", "elm") for b in ("bark", "leaf") for i in "12"])
    assert "data.class_level=2 (elm, oak) or data.class_level=3 (bark, leaf)" in refusal(tmp_path)
    assert read(tmp_path, class_level=2).read().labels.names == ["elm", "oak"]
    assert read(tmp_path, class_level=-1).read().labels.names == ["bark", "leaf"]
    assert "data.class_level" in refusal(tmp_path, class_level=5)


def test_patients_are_not_classes(tmp_path):
    write_images(tmp_path, [f"patient{p}/{i}.png" for p in range(3) for i in range(4)])
    assert "not clear which folders are the classes" in refusal(tmp_path)


RECORDS = [{"file": f"{['top', 'side'][i % 2]}/s{i}.png", "label": "xy"[i // 4], "meta": {"age": i}} for i in range(8)]
TEXT = "\n".join(["file,label,meta.age", *(f"{r['file']},{r['label']},{r['meta']['age']}" for r in RECORDS)]).encode()
LINES = "\n".join(map(json.dumps, RECORDS)).encode()


@pytest.fixture
def views(tmp_path):
    write_images(tmp_path, [record["file"] for record in RECORDS])
    return tmp_path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("b.jsonl", LINES.replace(b"\n", b"\r")),
        ("a.json", json.dumps(RECORDS, indent=1).encode("utf-8-sig")),
        ("a.jsonl.gz", gzip.compress(LINES)),
        ("a.csv.bz2", bz2.compress(TEXT)),
        ("a.CSV.xz", lzma.compress(TEXT)),
        ("a.csv.zip", TEXT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_and_compressed_tables(views, name, content):
    (views / name).write_bytes(content)
    if name.endswith("zip"):
        with zipfile.ZipFile(views / name, "w") as archive:
            archive.writestr("a.csv", content)
    data = read(views)
    assert column(data) == {record["file"]: record["label"] for record in RECORDS}
    assert row_table(data.read())["meta.age"].tolist() == list("01234567")
    (views / name).write_bytes((views / name).read_bytes()[:-30])
    assert name in refusal(views)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("meta.parquet", "PAR1"),
        ("export.json", json.dumps({"images": RECORDS})),
        ("task.xml", "".join(f'<image name="{record["file"]}"/>' for record in RECORDS)),
    ],
    ids=["parquet", "json", "xml"],
)
def test_a_table_that_cannot_be_read_is_not_passed_over(views, name, content):
    (views / name).write_text(content)
    assert name in refusal(views)
    assert read(views, use_tables=False).read().labels.names == ["side", "top"]


def test_several_lists_for_one_split(tmp_path):
    write_images(tmp_path, [f"{c}/{c}{i}.png" for c in ("cat", "dog") for i in range(8)])
    for c in "cat", "dog":
        write_lines(tmp_path / f"lists/test_{c}.txt", None, [f"{c}{i}.png" for i in range(3)])
    assert in_test(read(tmp_path)) == {f"{c}/{c}{i}.png" for c in ("cat", "dog") for i in range(3)}
    write_lines(tmp_path / "lists/train_fold2.txt", None, ["cat0.png", "dog5.png"])
    assert "in two splits" in refusal(tmp_path)
    assert len(in_test(read(tmp_path, columns={"split": "none"}))) == 3


@pytest.mark.parametrize(
    "form",
    [
        "https://example.org/bucket/v2/scan%20({i}).png?token=a%2Fb",
        "/data/local-files/?d=old/scan%20({i}).png",
        "/data/upload/7/0c1d2e3{i}-scan_{i}.png",
        "../input/raw scans/scan ({i}).dcm",
        "C:\\old\\exam{i}\\1.2.840\\000000.dcm",
    ],
)
def test_paths_that_a_tool_changed(tmp_path, form):
    expected = {f"small/exam{i}/scan ({i}).png": "ab"[i % 2] for i in range(6)}
    write_images(tmp_path, expected)
    write_lines(tmp_path / "labels.csv", "image,label", [f"{form.format(i=i)},{'ab'[i % 2]}" for i in range(6)])
    assert column(read(tmp_path)) == expected


def test_a_name_that_a_spreadsheet_lost_leaves_its_image_unlabelled(tmp_path):
    write_images(tmp_path, ["-x.png", "a.png", "b.png", "c.png"])
    rows = ["#NAME?,1,0,0", "a.png,1,0,0", "b.png,0,1,0", "c.png,0,1,0"]
    write_lines(tmp_path / "_classes.csv", "filename, ill, well, Unlabeled", rows)
    data = read(tmp_path)
    assert (column(data), left_out(data)) == ({"a.png": "ill", "b.png": "well", "c.png": "well"}, {"unlisted": 1})


def test_a_row_for_each_study_labels_its_folder(tmp_path):
    write_images(tmp_path, [f"p{70 + s // 2}/s{900 + s}/{i}.png" for s in range(8) for i in range(2)])
    rows = [f"{70 + s // 2},{900 + s},['{'ab'[s % 2]}']" for s in range(8)]
    write_lines(tmp_path / "reports.csv", "subject_id,study_id,labels", rows)
    table = row_table(read(tmp_path).read())
    assert table[["label", "group"]].to_numpy().tolist() == [["ab"[n // 2 % 2], f"{70 + n // 4}"] for n in range(16)]


def test_a_number_means_the_folder_where_many_files_have_it(tmp_path):
    expected = {f"{plane}/{p}/{i}.png": f"{p % 2}" for plane in ("axial", "coronal") for p in range(6) for i in "01"}
    write_images(tmp_path, expected)
    write_lines(tmp_path / "tears.csv", "exam,label", [f"{p},{p % 2}" for p in range(6)])
    assert column(read(tmp_path)) == expected


def test_a_row_for_a_patient_labels_both_eyes_or_one(tmp_path):
    write_images(tmp_path, [f"E{p}_{eye}.png" for p in range(6) for eye in ("OD", "OS")])
    write_lines(tmp_path / "t.csv", "Left eye,Right eye,dx", [f"E{p}_OS.png,E{p}_OD.png,{p % 2}" for p in range(6)])
    data = read(tmp_path)
    assert column(data) == {f"E{p}_{eye}.png": f"{p % 2}" for p in range(6) for eye in ("OD", "OS")}
    assert row_table(data.read())["group"].factorize()[0].tolist() == [n // 2 for n in range(12)]
    write_lines(tmp_path / "t.csv", "code,eye,dx", [f"E{p},{'LR'[p % 2]},{p // 3}" for p in range(6)])
    assert column(read(tmp_path)) == {f"E{p}_{['OS', 'OD'][p % 2]}.png": f"{p // 3}" for p in range(6)}


def test_patients_are_found_in_a_data_frame(tmp_path):
    names = [f"R{p:02}_{i}.png" for p in range(10) for i in range(2)]
    write_images(tmp_path, names)
    frame = pd.DataFrame({"path": [tmp_path / name for name in names], "label": list("aabb" * 5)})
    assert row_table(ImageDataModule(data=frame).read())["group"].tolist() == [name[:3] for name in names]


def test_an_unlabelled_folder_is_no_class(tmp_path):
    write_images(tmp_path, [f"{c}/{i}.png" for c in ("cat", "dog", "Unlabeled") for i in range(3)])
    data = read(tmp_path)
    assert (data.read().labels.names, left_out(data)) == (["cat", "dog"], {"unlisted": 3})


def test_labels_that_differ_by_a_full_stop_or_by_width_are_one_class(tmp_path):
    spellings = ["Normal", "normal.", "\uff2e\uff2f\uff32\uff2d\uff21\uff2c", "Normal\u3002", "normal .", "Type 1.5"]
    write_images(tmp_path / "table", [f"{i}.png" for i in range(6)])
    rows = [f"{i}.png,{label}" for i, label in enumerate(spellings)]
    (tmp_path / "table/labels.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    write_images(tmp_path / "folders", [f"{label}/{i}.png" for i, label in enumerate(spellings)])
    for root in "table", "folders":
        assert np.bincount(read(tmp_path / root).read().labels.values).tolist() == [5, 1]


def test_masks_among_new_images_are_not_listed(tmp_path, caplog):
    caplog.set_level("INFO")
    write_images(tmp_path, ["a.png", "more/b.jpg"])
    write_masks(tmp_path, ["a_mask.png", "more/b_seg.png"])
    assert list_samples(survey(tmp_path)) == [tmp_path / "a.png", tmp_path / "more/b.jpg"]
    assert "2 masks" in caplog.text


@pytest.mark.parametrize("form", [{"imagej": True}, {"ome": True}])
@pytest.mark.parametrize(("dtype", "step"), [(np.uint8, 1), (np.uint16, 257)])
def test_the_channels_of_a_tiff_are_not_frames(tmp_path, form, dtype, step):
    def saved(values, axes):
        planes = (step * np.array(values)[:, None, None] * np.ones((8, 8))).astype(dtype)
        tifffile.imwrite(tmp_path / "a.tif", planes, photometric="minisblack", metadata={"axes": axes}, **form)
        return read_image(tmp_path / "a.tif", 8, 3)[:, 0, 0].tolist()

    assert saved([10, 200, 90], "CYX") == [10, 200, 90]
    assert saved([10, 200], "CYX") == [10, 200, 0]
    with pytest.raises(UnreadableImage, match="5 channels"):
        saved([1, 2, 3, 4, 5], "CYX")
    with pytest.raises(UnreadableImage, match="3 frames"):
        saved([10, 200, 90], "ZYX")
