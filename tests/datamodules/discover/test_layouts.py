"""The layouts of well-known medical sets, and their kin: each gives its right labels, groups and split."""

import csv
import gzip
import shutil
import zlib

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from datamodules import DataOptions, ImageDataModule
from datamodules.discover.groups.finding import describe_groups
from datamodules.tables import left_out_table, row_table


def write_images(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=(32, 32), dtype=np.uint8)
        Image.fromarray(noise).save(root / name)


def write_masks(root, names):
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.tri(32, k=index, dtype=np.uint8) * 255).save(root / name)


def write_lines(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([*([header] if header else []), *rows]) + "\n")


def read(root, **options):
    return ImageDataModule(DataOptions(name="folder", root=root, **options))


def column(data, title="label"):
    """By the image's path below the root."""
    table = row_table(data.split()) if title == "split" else row_table(data.read())
    return dict(
        zip((path.removeprefix(f"{data.options.folder}/") for path in table["path"]), table[title], strict=True)
    )


def in_test(data):
    return {path for path, split in column(data, "split").items() if split == "test"}


def refusal(root, **options):
    with pytest.raises(ValueError, match=r"data\.\w+") as error:
        _ = read(root, **options).split()
    return str(error.value)


def left_out(data):
    return left_out_table(data.read())["reason"].value_counts().to_dict()


def said(data):
    return "\n".join([*data.read().remarks.notes, *data.read().remarks.warnings])


def test_ids_without_extension_and_an_unlabelled_test_folder(tmp_path):
    write_images(tmp_path, [f"{'train' if i < 15 else 'test'}_images/a{i:04x}.png" for i in range(20)])
    write_lines(tmp_path / "train.csv", "id_code,diagnosis", [f"a{i:04x},{i % 5}" for i in range(15)])
    write_lines(tmp_path / "test.csv", "id_code", [f"a{i:04x}" for i in range(15, 20)])
    write_lines(tmp_path / "sample_submission.csv", "id_code,diagnosis", [f"a{i:04x},0" for i in range(15, 20)])
    data = read(tmp_path)
    assert column(data) == {f"train_images/a{i:04x}.png": str(i % 5) for i in range(15)}
    assert left_out(data) == {"unlisted": 5}


def test_storage_folders_are_not_classes_and_lesions_are_groups(tmp_path):
    names = [f"images_part_{1 + i // 12}/ISIC_{i:03}.jpg" for i in range(24)]
    write_images(tmp_path, names)
    shutil.copytree(tmp_path / "images_part_1", tmp_path / "more_images_part_1")
    rows = [f"HAM_{i // 2},ISIC_{i:03},{['bkl', 'mel', 'nv'][i // 2 % 3]},histo,50.0" for i in range(24)]
    write_lines(tmp_path / "metadata.csv", "lesion_id,image_id,dx,dx_type,age", rows)
    write_lines(tmp_path / "pixels.csv", "pixel0,pixel1,label", [f"{i},{i},{i % 3}" for i in range(24)])
    data = read(tmp_path)
    assert column(data) == {name: ["bkl", "mel", "nv"][i // 2 % 3] for i, name in enumerate(names)}
    assert column(data, "group") == {name: f"HAM_{i // 2}" for i, name in enumerate(names)}
    assert list(row_table(data.split()).columns) == ["path", "label", "group", "split", "copies", "dx_type", "age"]
    for words in "label from 'dx'", "grouped by the column 'lesion_id'", "not used for training: dx_type, age.":
        assert words in said(data)


def test_one_hot_columns_with_groups_from_a_second_table(tmp_path):
    write_images(tmp_path, [f"input/ISIC_{i}.jpg" for i in range(12)])
    marks = [",".join(f"{float(i % 3 == k)}" for k in range(4)) for i in range(12)]
    write_lines(tmp_path / "truth.csv", "image,MEL,NV,BCC,UNK", [f"ISIC_{i},{marks[i]}" for i in range(12)])
    write_lines(tmp_path / "meta.csv", "image,lesion_id,sex", [f"ISIC_{i},L{i % 6},{'fm'[i % 2]}" for i in range(12)])
    table = row_table(read(tmp_path).read())
    assert table["label"].tolist() == ["MEL", "NV", "BCC"] * 4
    assert table["group"].tolist() == [f"L{i % 6}" for i in range(12)]
    assert table["sex"].tolist() == ["f", "m"] * 6


@pytest.mark.parametrize(
    "line", ["P{i} {name} {label} site{site}", "{name},{label}", "{label}\t{name}", "{name} {label}"]
)
def test_lists_with_no_header(tmp_path, line):
    expected = {}
    for split, count in ("train", 24), ("test", 6):
        names = [f"scan{' ' * (line == '{name} {label}')}{i}.png" for i in range(count)]  # alike in both folders
        labels = [["negative", "positive"][i % 2] for i in range(count)]
        write_images(tmp_path, [f"{split}/{name}" for name in names])
        rows = [
            line.format(i=f"{split}{i // 4 * 2 + i % 2}", name=names[i], label=labels[i], site=i % 3)
            for i in range(count)
        ]
        write_lines(tmp_path / f"{split}.txt", None, rows)
        expected |= {f"{split}/{name}": label for name, label in zip(names, labels, strict=True)}
    data = read(tmp_path)
    assert column(data) == expected
    assert in_test(data) == {name for name in expected if name.startswith("test")}
    assert ("Ptrain3" in set(row_table(data.read())["group"])) == line.startswith("P")


def test_a_workbook_with_a_cover_sheet_and_ids_that_lost_their_zeros(tmp_path):
    names = [f"hospital_{'ab'[i // 6]}/{i + 7:04}.png" for i in range(12)]
    write_images(tmp_path, names)
    book = openpyxl.Workbook()
    book.active.append(["Exported by the registry"])
    sheet = book.create_sheet("Labels")
    for row in [["Study of 2020"], [], ["Bild-ID", "Befund", "Age"], *([i + 7, i % 2, 8 + i] for i in range(12))]:
        sheet.append(row)
    book.save(tmp_path / "labels.xlsx")
    assert column(read(tmp_path)) == {name: str(i % 2) for i, name in enumerate(names)}
    (tmp_path / "labels.xlsx").write_bytes((tmp_path / "labels.xlsx").read_bytes()[:900])
    with pytest.raises(ValueError, match=r"labels\.xlsx is damaged"):
        column(read(tmp_path))


def test_a_row_for_each_box_counts_the_image_once(tmp_path):
    write_images(tmp_path, [f"images/case-{i}.png" for i in range(10)])
    rows = [f"case-{i},{box}" for i in range(10) for box in (["1,5,1", "9,5,1"] if i % 2 else [",,0"])]
    write_lines(tmp_path / "labels.csv", "patientId,x,width,Target", rows)
    table = row_table(read(tmp_path).read())
    assert table["label"].tolist() == ["0", "1"] * 5
    assert table.loc[1, ["x", "width"]].tolist() == ["1|9", "5"]
    write_lines(tmp_path / "labels.csv", "patientId,x,width,Target", [*rows, "case-0,1,1,1"])
    assert "line 2: the image has several rows, with the labels 0, 1" in refusal(tmp_path)
    assert column(read(tmp_path, finding=1))["images/case-0.png"] == "1 present"


@pytest.mark.parametrize("joint", ["|", "; "])
def test_one_of_several_findings_in_a_cell_with_a_published_test_list(tmp_path, joint):
    findings = ["No Finding", "Effusion", "Mass", f"Effusion{joint}Mass", f"Mass{joint}Effusion"]
    write_images(tmp_path, [f"images_00{1 + i // 10}/images/{i}_0.png" for i in range(20)])
    rows = [f"{i}_0.png,{findings[i % 5]},{i}" for i in range(20)]
    write_lines(tmp_path / "Data_Entry.csv", "Image Index,Finding Labels,Patient ID", rows)
    write_lines(tmp_path / "BBox_List.csv", "Image Index,Finding Label,x", ["1_0.png,Effusion,3", "2_0.png,Mass,4"])
    write_lines(tmp_path / "test_list.txt", None, [f"{i}_0.png" for i in range(5)])
    assert read(tmp_path).classes == ["Effusion", "Mass"]
    assert "no finding 'Hernia'" in (said := refusal(tmp_path, finding="Hernia"))
    assert "one of: Effusion (12), Mass (12), No Finding (4)" in said
    data = read(tmp_path, finding="mass")
    assert data.classes == ["Mass absent", "Mass present"]
    assert data.read().labels.values.tolist() == [0, 0, 1, 1, 1] * 4
    assert in_test(data) == {f"images_001/images/{i}_0.png" for i in range(5)}


def test_a_column_for_each_finding_with_uncertain_marks(tmp_path):
    marks = ["1.0", "0.0", "", "-1.0"]
    for split, patients in ("train", range(12)), ("valid", range(12, 16)):
        names = [f"{split}/patient{i:03}/study1/view1.jpg" for i in patients]
        write_images(tmp_path, names)
        rows = [f"CheXpert-small/{name},F,{i % 2}.0,{marks[i % 4]}" for i, name in enumerate(names)]
        write_lines(tmp_path / f"{split}.csv", "Path,Sex,Cardiomegaly,Edema", rows)
    assert read(tmp_path).read().labels.values.tolist() == [[0, 1], [1, 0], [0, -1], [1, -1]] * 4
    assert read(tmp_path, blank="absent").read().labels.values.tolist() == [[0, 1], [1, 0], [0, 0], [1, -1]] * 4
    assert read(tmp_path, finding="Cardiomegaly").read().labels.values.tolist() == [0, 1] * 8
    assert "uncertain in 4 images. Say what that means with data.uncertain=" in refusal(tmp_path, finding="Edema")
    for meaning, labels in ("positive", [1, 0, 0, 1]), ("negative", [1, 0, 0, 0]), ("skip", [1, 0, 0]):
        data = read(tmp_path, finding="Edema", uncertain=meaning, blank="absent")
        assert data.read().labels.values.tolist() == labels * 4
        assert left_out(data) == ({"uncertain": 4} if meaning == "skip" else {})


@pytest.fixture
def flat(tmp_path):
    write_images(tmp_path, [f"{i}.png" for i in range(24)])
    return tmp_path


def write_labels(root, header, cells):
    write_lines(root / "labels.csv", header, [f"{i}.png,{cells(i)}" for i in range(24)])


@pytest.mark.parametrize("missing", ["NA", "", "NaN", "#N/A", "n/a"])
def test_a_missing_label_is_no_class(flat, missing):
    rows = [f'"{i + 1}","{i}.png",{"ab"[i % 2] if i < 20 else missing}' for i in range(24)]
    write_lines(flat / "labels.csv", '"","path","label"', rows)
    assert "line 22: its label is missing" in refusal(flat)
    data = read(flat, skip_unlabelled=True)
    assert column(data) == {f"{i}.png": "ab"[i % 2] for i in range(20)}
    assert left_out(data) == {"unlabelled": 4}


def test_a_comma_within_a_class_joins_no_findings(flat):
    names = ["carcinoma, ductal", "carcinoma, lobular", "None"]
    write_labels(flat, "path,label", lambda i: f'"{names[i % 3]}"')
    assert read(flat).classes == names


def test_a_patient_column_beats_one_called_group(flat):
    write_labels(flat, "path,label,group,patient_id", lambda i: f"{'ab'[i // 2 % 2]},week {i % 8},P{i // 2}")
    data = read(flat)
    assert column(data, "group")["5.png"] == "P2"
    assert "not used for training: group" in said(data)
    assert column(read(flat, columns={"group": "Group"}), "group")["5.png"] == "week 5"
    assert set(row_table(read(flat, columns={"group": "none"}).read())["group"]) == {""}


@pytest.mark.parametrize("title", ["set", "Aufteilung"])
def test_a_split_column_is_known_by_its_content(flat, title):
    write_labels(flat, f"path,label,{title}", lambda i: f"{'ab'[i % 2]},{'Test set' if i >= 22 else 'training'}")
    assert in_test(read(flat)) == {"22.png", "23.png"}
    assert len(in_test(read(flat, columns={"split": "none"}))) == 5


def test_columns_that_look_as_if_they_had_a_role_are_warned_of(flat):
    write_labels(flat, "path,label,fold,Animal ID,dx", lambda i: f"{'ab'[i % 2]},{i % 5},A{i // 2},{'xyz'[i % 3]}")
    text = said(read(flat))
    assert "'fold' is not used. If it is the split" in text
    assert "grouped by the column 'Animal ID'" in text
    assert "pass data.columns.label=dx" in text


def test_a_doubtful_table_stops_the_run_and_its_override_cures_that(flat):
    write_labels(flat, "Datei,Befund,Station", lambda i: f"{['gut', 'böse'][i % 2]},{'NSW'[i % 3]}")
    assert "label=Befund  # gut (12), böse (12)\n  data.columns.label=Station  # N (8)" in refusal(flat)
    assert (
        read(flat, columns={"label": "Befund"}).classes == read(flat, columns={"label": 2}).classes == ["böse", "gut"]
    )
    assert "no column 'Befnd'" in refusal(flat, columns={"label": "Befnd"})
    write_lines(flat / "labels.csv", "early,late,label", [f"{i}.png,{i + 12}.png,{'ab'[i % 2]}" for i in range(12)])
    assert "data.columns.path= one of: early, late" in refusal(flat)
    assert list(column(read(flat, columns={"path": "late"}))) == [f"{i}.png" for i in range(12, 24)]


def test_two_tables_of_the_same_images_are_chosen_between(flat):
    write_labels(flat, "path,label", lambda i: "ab"[i % 2])
    write_lines(flat / "second.csv", "path,label", [f"{i}.png,{'cd'[i % 2]}" for i in range(24)])
    assert "Choose one with data.csv=" in refusal(flat)
    assert read(flat, csv="second.csv").classes == ["c", "d"]


@pytest.fixture
def classes(tmp_path):
    write_images(tmp_path, [f"{name}/{name}{i}.png" for name in ("cat", "dog") for i in range(8)])
    return tmp_path


def test_a_table_that_names_no_image_is_never_passed_over_for_the_folders(classes):
    write_lines(classes / "truth.csv", "id,label", [f"X-{i},{'ab'[i % 2]}" for i in range(16)])
    message = refusal(classes)
    assert all(words in message for words in ("truth.csv", "data.use_tables=false"))
    assert "data.columns.path=" not in message  # no column would do
    assert read(classes, use_tables=False).classes == ["cat", "dog"]


def test_harmless_tables_beside_class_folders_refuse_nothing(classes):
    write_lines(classes / "class_dict.csv", "class_index,class", ["0,cat", "1,dog"])
    write_lines(classes / "notes.txt", None, ["Taken in May, by two of us.", "See the paper"])
    write_lines(classes / "dataset-metadata.json", None, ["{}"])
    write_lines(classes / "cat.metadata.csv", "FILE NAME,FORMAT,URL", [f"CAT{i},PNG,u{i % 2}" for i in range(8)])
    write_images(classes, ["outputs/run/curves.png"])
    for name in "run.json", "config.yaml", "splits.csv":
        write_lines(classes / "outputs/run" / name, "path,label", ["cat/cat0.png,dog"])
    data = read(classes)
    assert data.classes == ["cat", "dog"]
    assert row_table(data.read())["URL"].tolist() == ["u0", "u1"] * 4 + [""] * 8


def test_folders_may_give_the_classes_and_a_table_the_patients(classes):
    rows = [f"{name}{i},{name[0]}{i // 2},{['red', 'black'][i % 2]}" for name in ("cat", "dog") for i in range(8)]
    write_lines(classes / "info.csv", "file,subject,fur", rows)
    assert "data.columns.label=none" in refusal(classes)
    data = read(classes, columns={"label": "none"})
    assert (data.classes, column(data, "group")["dog/dog5.png"]) == (["cat", "dog"], "d2")


def test_a_table_of_patients_labels_their_folders(tmp_path):
    write_images(tmp_path, [f"scans/P{p}/{i}.png" for p in range(8) for i in range(2)])
    write_lines(tmp_path / "clinical.csv", "Patient,Diagnosis", [f"P{p},{'ab'[p % 2]}" for p in range(8)])
    table = row_table(read(tmp_path).read())
    assert table[["label", "group"]].to_numpy().tolist() == [["ab"[i // 2 % 2], f"P{i // 2}"] for i in range(16)]


def test_a_missing_file_is_not_replaced_by_its_namesake(tmp_path):
    write_images(tmp_path, [f"{name}/{i}.png" for name in "ab" for i in range(4)])
    write_lines(tmp_path / "labels.csv", "path,label", [f"{name}/{i}.png,{name}" for name in "ab" for i in range(4)])
    (tmp_path / "a/1.png").unlink()
    assert "a/1.png: there is no such file" in refusal(tmp_path)
    write_lines(tmp_path / "labels.csv", "id,label", [f"{i},{'xy'[i % 2]}" for i in range(4)])
    assert "'0' fits both" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("scan", "mask"),
    [
        ("{c}/{c} ({i}).png", "{c}/{c} ({i})_mask.png"),
        ("{c}/{c} ({i}).png", "{c}/{c} ({i})_mask_1.png"),
        ("{c}/{c}{i}.jpg", "{c}/{c}{i}-seg.png"),
        ("{c}/images/{i}.png", "{c}/masks/{i}.png"),
        ("{c}/scans/{i}.png", "{c}/lung masks/{i}.png"),
        ("{c}/{c}{i}.png", "ground_truth/{c}{i}.png"),
    ],
)
def test_masks_are_not_samples(tmp_path, scan, mask):
    expected = {scan.format(c=c, i=i): c for c in ("benign", "normal") for i in range(4)}
    write_images(tmp_path, expected)
    write_masks(tmp_path, [mask.format(c=c, i=i) for c in ("benign", "normal") for i in range(4)])
    data = read(tmp_path)
    assert (column(data), left_out(data)) == (expected, {"mask": 8})


def test_a_class_may_be_called_mask(tmp_path):
    expected = {f"{name}/{i}.png": name for name in ("mask", "no_mask") for i in range(4)}
    write_images(tmp_path, expected)
    assert column(read(tmp_path)) == expected


@pytest.mark.parametrize(
    "pattern",
    [
        "{s}ing_set/{c}",
        "{s}ing_set/{s}ing_set/{c}",
        "chest/{s}/{c}",
        "seg_{s}/{c}",
        "{c}/{s}",
        "{c}_{s}",
        "{s}Data/{c}",
    ],
)
def test_splits_by_their_folders(tmp_path, pattern):
    names = {f"{pattern.format(s=s, c=c)}/{i}.png": (c, s) for s in ("train", "test") for c in "ab" for i in range(4)}
    write_images(tmp_path, names)
    data = read(tmp_path)
    assert column(data) == {name: label for name, (label, _) in names.items()}
    assert in_test(data) == {name for name, (_, split) in names.items() if split == "test"}


def test_class_folders_that_differ_in_case_are_one_class(tmp_path):
    folders = "train/Normal", "train/Covid", "test/NORMAL", "test/covid"
    write_images(tmp_path, [f"{folder}/{i}.png" for folder in folders for i in range(4)])
    data = read(tmp_path)
    assert (data.classes, data.subset("test").labels.bincount().tolist()) == (["Covid", "Normal"], [4, 4])
    assert "'NORMAL' as 'Normal'" in said(data)


def test_no_scan_is_dropped_in_silence(classes):
    for name in "cat/volume.nii.gz", "dog/volume.mha":
        (classes / name).write_bytes(gzip.compress(bytes(400)))
    assert all(name in refusal(classes) for name in ("cat/volume.nii.gz", "dog/volume.mha"))
    write_images(classes, ["loose.png"])
    assert left_out(read(classes, skip_unreadable=True)) == {"unreadable": 2, "unlisted": 1}


def write_patients(root, count):
    write_images(root, [f"{c}/SOB/{c}-{p:03}/{zoom}X/0.png" for c in "bm" for p in range(count) for zoom in (40, 100)])


def test_patients_folders_are_groups(tmp_path):
    write_patients(tmp_path, 6)
    for level in None, 3, -2:
        data = read(tmp_path, group_level=level)
        assert row_table(data.read())["group"].tolist() == [
            f"{c}-{p:03}" for c in "bm" for p in range(6) for _ in range(2)
        ]
        assert "(b-000 for " in describe_groups(data.read(), with_example=True)
        assert "b-000" not in describe_groups(data.read(), with_example=False)
        assert said(data).count(describe_groups(data.read(), with_example=True)) == 1
    assert set(row_table(read(tmp_path, group_level=0).read())["group"]) == {""}
    assert "data.group_level finds no group" in refusal(tmp_path, group_level=7)


def test_too_few_patients_to_split_by_stop_the_run(tmp_path):
    write_images(tmp_path, [f"{c}/patient{p}/{i}.png" for c, p in zip("aabb", range(4), strict=True) for i in range(9)])
    assert "data.find_groups=false" in refusal(tmp_path)
    assert len(in_test(read(tmp_path, find_groups=False))) == 7


def test_groups_from_names(tmp_path):
    write_images(tmp_path, [f"{c}/person{p}_{i}.png" for c in "ab" for p in range(5) for i in range(2)])
    assert row_table(read(tmp_path).read())["group"].tolist() == [f"person{p}" for p in "0011223344" * 2]
    data = read(tmp_path, group_pattern=r"person(\d+)")
    assert row_table(data.read())["group"].tolist() == list("0011223344" * 2)
    assert row_table(data.split()).groupby("group")["split"].nunique().max() == 1


@pytest.mark.parametrize("options", [{"finding": "cat"}, {"columns": {"group": "patient"}}, {"skip_unlabelled": True}])
def test_a_setting_for_tables_is_not_ignored_where_there_is_none(classes, options):
    assert f"Leave out data.{next(iter(options))}" in refusal(classes, **options)


def test_a_zip_finds_its_table_under_a_wrapper(tmp_path):
    write_images(tmp_path / "study/v1", [f"images/site_{i % 2}/s{i}.png" for i in range(8)])
    write_lines(tmp_path / "study/v1/meta.csv", "id,dx", [f"s{i},{'ab'[i // 4]}" for i in range(8)])
    archive = shutil.make_archive(tmp_path / "study", "zip", tmp_path / "study")
    assert row_table(read(archive).read())["label"].tolist() == list("aaaabbbb")


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    root = tmp_path_factory.mktemp("shelf")
    write_images(root, [f"part_{i % 2}/scan {i}é.png" for i in range(16)])
    return root


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(
    rows=st.lists(st.integers(0, 15), min_size=6, max_size=30).filter(lambda rows: len(set(rows)) >= 6),
    labels=st.lists(st.sampled_from(["a", "bénin", 'c "d"', "NA"]), min_size=16, max_size=16),
    order=st.permutations(range(4)),
    form=st.sampled_from(["part_{p}/scan {i}é.png", "scan {i}é", "D:\\old\\PART_{p}\\SCAN {i}É.PNG"]),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_no_row_is_lost_or_doubled(shelf, rows, labels, order, form, delimiter, encoding):
    labels[rows[0]] = "a"
    cells = [[form.format(p=i % 2, i=i), labels[i], f"P{i // 3}", str(i)] for i in rows]
    with (shelf / "labels.csv").open("w", newline="", encoding=encoding) as file:
        lines = [["Aufnahme", "label", "patient", "age"], *cells]
        csv.writer(file, delimiter=delimiter).writerows([line[k] for k in order] for line in lines)
    data = read(shelf, skip_unlabelled=True)
    kept = [i for i in dict.fromkeys(rows) if labels[i] != "NA"]
    expected = [[f"{shelf}/part_{i % 2}/scan {i}é.png", labels[i], f"P{i // 3}", str(i)] for i in kept]
    assert row_table(data.read())[["path", "label", "group", "age"]].to_numpy().tolist() == expected
    assert sorted([*row_table(data.read())["path"], *left_out_table(data.read())["path"]]) == sorted(
        map(str, shelf.rglob("*.png"))
    )
