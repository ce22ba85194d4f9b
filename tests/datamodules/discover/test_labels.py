"""Which column is the label, what several rows about one image mean, and whether the advice works."""

import json
import shlex

import numpy as np
import pytest

from datamodules import DataOptions
from datamodules.discover.files import labelled_files
from datamodules.discover.inputs import Files, Precedent
from datamodules.pipeline import build_manifest, build_split_manifest
from datamodules.read.image import ImageReader
from datamodules.remarks import Remarks
from tests.datamodules.discover.test_layouts import write_images, write_lines, write_masks
from tests.datamodules.read.scans import dicom

COUNT = 24
FINDINGS = ["Dry eye", "Support Device", "Age-related macular degeneration"]


def found(root, remarks=None, **settings):
    """Returns each file's class or marks, by its path below the root."""
    options = DataOptions(name="folder", root=root, **settings)
    rows = labelled_files(Files(root, options.csv and options.table()), options, remarks or Remarks())
    return {str(row.path.relative_to(root)): row.marks or row.label for row in rows}


def notes(root, **settings):
    found(root, remarks := Remarks(), **settings)
    return "\n".join([*remarks.notes, *remarks.warnings])


def stop(root, **settings):
    with pytest.raises(ValueError, match=r"data\.\w+|Add a column") as error:
        found(root, **settings)
    return str(error.value)


def advice(message):
    """Returns the settings of each command in a message, as a shell would pass them."""
    commands = []
    for line in message.splitlines()[1:]:
        settings = dict(word.removeprefix("data.").split("=", 1) for word in shlex.split(line, comments=True))
        settings |= {key: json.loads(settings[key]) for key in {"skip_unlabelled", "exclude_classes"} & set(settings)}
        commands.append({"columns": {"label": settings.pop("columns.label", None)}, **settings})
    return commands


@pytest.fixture
def flat(tmp_path):
    write_images(tmp_path, [f"s{i}.png" for i in range(COUNT)])
    return tmp_path


def write_table(root, header, rows_of, name="t.csv"):
    """`rows_of` gives the cells of an image's row, or a list with those of each of its rows."""
    rows = [(i, cells) for i in range(COUNT) for cells in np.atleast_1d(rows_of(i))]
    write_lines(root / name, f"file,{header}", [f"s{i}.png,{cells}" for i, cells in rows])


def each(label_of):
    return {f"s{i}.png": label_of(i) for i in range(COUNT)}


def bits(i, count=3):
    return [i >> k & 1 for k in range(count)]


def joined(cells):
    return ",".join(map(str, cells))


def test_every_offered_label_works_when_it_is_followed(flat):
    def cells(i):
        stage = "IV" if i == 0 else "" if i == 1 else ["I", "II"][i // 4 % 2]
        return f"note {i},{['benign', 'malignant'][i % 2]},{stage},{i // 2 % 2},{int(i % 3 == 0)},{i}.5"

    write_table(flat, "Diagnosis,Classification,Stage (TNM),smoker,died,size", cells)
    message = stop(flat)
    assert "label=Classification  # benign (12), malignant (12)" in message
    options = (DataOptions(name="folder", root=flat, **settings) for settings in advice(message))
    assert [build_split_manifest(chosen).classes for chosen in options] == [
        ["benign", "malignant"],
        ["I", "II"],
        ["0", "1"],
        ["0", "1"],
        ["smoker", "died"],
    ]


def test_one_candidate_is_taken_from_whichever_table_has_it(flat):
    write_table(flat, "Sex,Histology,taken", lambda i: f"{'FM'[i // 2 % 2]},{'ab'[i % 2]},2020-01-0{1 + i % 3}")
    write_table(flat, "Manufacturer", lambda i: "XYZ"[i % 3], "scanners.csv")
    assert found(flat) == each(lambda i: "ab"[i % 2])
    write_table(flat, "Subtype", lambda i: "XYZ"[i % 3], "more.csv")
    assert [set(found(flat, **settings).values()) for settings in advice(stop(flat))] == [set("XYZ"), set("ab")]


def test_two_columns_of_yes_and_no_are_findings_only_if_the_user_says_so(flat):
    write_table(flat, "cancer,smoker", lambda i: joined(bits(i, 2)))
    assert [found(flat, **settings)["s1.png"] for settings in advice(stop(flat))] == [
        "1",
        "0",
        {"cancer": 1, "smoker": 0},
    ]


@pytest.mark.parametrize("title", ["lesion", "thyroid", "Eye condition", "ICD code"])
def test_no_title_hides_a_column_of_classes(flat, title):
    write_table(flat, title, lambda i: "abc"[i % 3])
    assert found(flat) == each(lambda i: "abc"[i % 3])
    write_table(flat, f"{title},smoker", lambda i: f"{'abc'[i % 3]},{i % 2}")
    assert [settings["columns"]["label"] for settings in advice(stop(flat))] == [title, "smoker"]


def test_risk_factors_do_not_outweigh_a_column_of_classes(flat):
    write_table(flat, "histology,smoker,diabetic,obese", lambda i: f"{'abc'[i % 3]},{joined(bits(i))}")
    assert "data.columns.label=histology" in stop(flat)


def test_no_finding_vanishes_for_its_title_or_a_stray_cell(flat):
    write_table(
        flat, f"male,Age,{joined(FINDINGS)}", lambda i: f"{i % 2},{i}," + ("1,maybe,0" if i == 1 else joined(bits(i)))
    )
    expected = each(lambda i: dict(zip(FINDINGS, [1, -1, 0] if i == 1 else bits(i), strict=True)))
    assert found(flat) == found(flat, covariates=["age"]) == expected
    assert "line 3: 'maybe'" in notes(flat)


@pytest.mark.parametrize("nothing", ["[]", "", "No Finding"])
def test_an_empty_list_is_no_finding(flat, nothing):
    write_table(flat, "labels", lambda i: [nothing, "['a']", "['b']", "\"['a', 'b']\""][i % 4])
    assert found(flat) == each(lambda i: dict(zip("ab", bits(i, 2), strict=True)))
    assert found(flat, finding="a") == each(lambda i: f"a {['absent', 'present'][i % 2]}")


@pytest.mark.parametrize(("absent", "mark"), [("0", -1), ("", 0)])
def test_a_blank_means_the_same_for_one_finding_as_for_all(flat, absent, mark):
    write_table(flat, "a,b,c", lambda i: joined(bit or absent for bit in bits(i)) if i else ",1,1")
    assert found(flat)["s0.png"]["a"] == found(flat, findings=["a", "b"])["s0.png"]["a"] == mark
    assert found(flat, finding="a", skip_unlabelled=True).get("s0.png") == (None if mark else "a absent")


def test_the_target_settles_the_kind(flat):
    write_table(flat, "label", lambda i: ["a", "b", "a+b"][i % 3])
    assert found(flat)["s2.png"] == {"a": 1, "b": 1}
    assert found(flat, target="classes")["s2.png"] == "a+b"
    write_table(flat, "a,b", lambda i: f"{i % 2},{1 - i % 2}")
    assert (found(flat)["s1.png"], found(flat, target="findings")["s1.png"]) == ("a", {"a": 1, "b": 0})
    assert "Leave out data.target" in stop(flat, target="classes", findings=["a", "b"])


@pytest.mark.parametrize("title", ["girth", "label"])
def test_a_number_is_not_taken_for_classes(flat, title):
    write_table(flat, title, lambda i: f"{40 + i}.5")
    for settings in {}, {"columns": {"label": title}}:
        labels = build_manifest(DataOptions(name="folder", root=flat, **settings)).labels
        assert (labels.kind, labels.title, labels.values[2]) == ("number", title, 42.5)


def votes(i):
    return np.roll(["abc"[i % 3], "abc"[i % 3], "abc"[(i + i % 2) % 3]], i // 2)


@pytest.mark.parametrize(("title", "name"), [("annotator", "{}"), ("who", "Dr {}"), ("rad_id", "R{}")])
def test_readers_are_settled_by_majority(flat, title, name):
    write_table(flat, f"{title},label", lambda i: [f"{name.format(k)},{vote}" for k, vote in enumerate(votes(i))])
    assert found(flat) == each(lambda i: "abc"[i % 3])
    assert "disagree about 12 images. The majority decides, so 12 rows are outvoted" in notes(flat)


def test_readers_in_columns_are_no_findings_and_a_tie_is_no_label(flat):
    write_table(flat, "reader1,reader2,reader3", lambda i: joined(bits(i)))
    assert found(flat) == each(lambda i: str(int(sum(bits(i)) > 1)))
    write_table(flat, "reader,label", lambda i: [f"A,{i % 2}", f"B,{i % 2 if i else 1}"])
    assert "readers are tied" in stop(flat)
    assert len(found(flat, skip_unlabelled=True)) == COUNT - 1


def test_each_readers_boxes_count_once(flat):
    def rows(i):
        boxes = [f"A,mass,{i},{k}" for k in range(3)] + [f"{who},cyst,{i + 1},{i}" for who in "AB"] + ["C,No finding,,"]
        return boxes if i % 2 else [f"{who},No finding,," for who in "ABC"]

    write_table(flat, "reader,class,x,y", rows)
    assert found(flat) == each(lambda i: {"cyst": i % 2, "mass": 0})


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        ("visit,label", "{k},{vote}", "differ in visit"),
        ("label", "{vote}", "If the rows are readers"),
        ("x,y,label", "{k}.5,{k}.25,{bit}", "places, not scans"),
    ],
)
def test_rows_that_disagree_are_not_findings(flat, header, row, cause):
    write_table(flat, header, lambda i: [row.format(k=k, vote=v, bit=int(v == "a")) for k, v in enumerate(votes(i))])
    assert cause in stop(flat)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("P{p}/visit{v}/{i}.png", "{v}"),
        ("P{p}_{i}_v{v}.png", "{v}"),
        ("P{p}/{p}_77{p}{v}_{i}.png", "77{p}{v}"),
        ("P{p}/2020010{v}/{i}.png", "2020-01-0{v}"),
        ("P{p}_0{v}_{i}.png", "{v}"),
    ],
)
def test_a_row_is_matched_by_as_many_keys_as_it_needs(tmp_path, name, key):
    visits = [(p, v, 1 + (p + v) % 2) for p in range(1, 9) for v in (1, 2)[: 1 + (p < 6)]]
    expected = {name.format(p=p, v=v, i=i): str(score) for p, v, score in visits for i in (1, 2)}
    write_images(tmp_path, expected)
    write_lines(tmp_path / "t.csv", "patient,score,visit", [f"P{p},{s},{key.format(p=p, v=v)}" for p, v, s in visits])
    assert found(tmp_path) == found(tmp_path, columns={"label": "score"}) == expected
    assert "further keys from 'visit'" in notes(tmp_path)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("AB-{:04}_scans/t1.png", "AB-{:03}"),
        ("X{}AB_1999/t1.png", "X{:02}AB"),
        ("AB{}_t1.png", "AB{:03}"),
        ("ab_{:03}.png", "AB-{}"),
        ("{:03}.png", "{}.png"),
        ("case{:03}.png", "{}"),
        ("p{:03}/a.png", "p{}/a.png"),
    ],
)
def test_ids_with_other_padding(tmp_path, name, cell):
    expected = {name.format(p): "ab"[p % 2] for p in range(1, 13)}
    write_images(tmp_path, expected)
    write_lines(tmp_path / "t.csv", "id,label", [f"{cell.format(p)},{'ab'[p % 2]}" for p in range(1, 13)])
    assert found(tmp_path) == expected


@pytest.mark.parametrize("name", ["{p:04}/visit{k}/{k}.png", "pt{p}/{k}/{k}.png", "site{k}/{p}_{k}.png"])
def test_a_patients_number_is_no_visit_site_or_slice(tmp_path, name):
    expected = {name.format(p=p, k=k): "abc"[p % 3] for p in range(12) for k in (1, 2)}
    write_images(tmp_path, expected)
    write_lines(tmp_path / "t.csv", "id,label", [f"{p},{'abc'[p % 3]}" for p in range(12)])
    assert found(tmp_path) == expected


@pytest.mark.parametrize(
    ("header", "row"),
    [("visit,reader,label", "{v},R{v},{bit}"), ("age,weight,a,b,c", "5{v},7{v},{bit},{other},{bit}")],
)
def test_visits_that_the_paths_do_not_show_are_not_merged(tmp_path, header, row):
    write_images(tmp_path, [f"P{p}/{name}.png" for p in range(8) for name in "ab"])
    rows = [f"P{p}," + row.format(v=v, bit=(p + v) % 2, other=p % 2) for p in range(8) for v in (1, 2, 3)]
    write_lines(tmp_path / "t.csv", f"patient,{header}", rows)
    assert "which the paths do not show" in stop(tmp_path)


def test_a_clinical_table_may_have_gaps_and_more_patients(tmp_path):
    write_images(tmp_path, [f"P{p}/{i}.png" for p in range(8) for i in range(2)])
    write_lines(tmp_path / "t.csv", "patient,kind", [f"P{p},{'ab'[p % 2] if p else ''}" for p in range(10)])
    assert len(found(tmp_path, remarks := Remarks(), columns={"label": "kind"})) == 14
    assert [file.reason for file in remarks.left_out] == ["unlabelled"] * 2
    assert "8 of its rows name 16 files. The other 2 name no file: line 10, 11." in remarks.notes
    write_images(tmp_path, ["Q9/0.png"])
    with pytest.raises(ValueError, match="P9: there is no such file"):
        build_manifest(DataOptions(name="folder", root=tmp_path, columns={"label": "kind"}))


def test_eyes_with_their_own_labels_are_not_joined_by_another_table(flat):
    write_table(flat, "label", lambda i: "ab"[i % 3 == 0])
    write_lines(flat / "eyes.csv", "left,right", [f"s{i}.png,s{i + 1}.png" for i in range(0, COUNT, 2)])
    manifest = build_manifest(DataOptions(name="folder", root=flat))
    assert (len(manifest.leads), len(set(manifest.groups))) == (COUNT, COUNT // 2)


@pytest.mark.parametrize(
    ("header", "row", "settings"),
    [
        ("ID,Label", "s{}_{},{}", {}),
        ("image,finding,value", "s{}.png,{},{}", {}),
        ("image,what,present", "s{}.png,{},{}", {}),
        ("image,what,label", "s{}.png,{},{}", {"target": "findings"}),
    ],
)
def test_a_long_table_of_image_and_finding(flat, header, row, settings):
    names = ["mass", "free_air", "cyst"]
    rows = [row.format(i, *pair) for i in range(COUNT) for pair in zip(names, bits(i), strict=True)]
    write_lines(flat / "t.csv", header, rows)
    assert not settings or "data.target=findings" in stop(flat)
    assert found(flat, **settings) == each(lambda i: dict(zip(names, bits(i), strict=True)))
    assert found(flat, finding="cyst")["s4.png"] == "cyst present"


def test_a_table_for_each_finding_labels_every_view(tmp_path):
    names, expected = ["tear", "cyst", "wear"], {}
    for split, exams in ("train", range(16)), ("valid", range(16, 22)):
        for i in exams:
            marks = dict(zip(names, bits(i), strict=True))
            expected |= {f"{split}/{view}/{i:03}.png": marks for view in ("front", "top")}
        for k, name in enumerate(names):
            write_lines(tmp_path / f"{split}-{name}.csv", None, [f"{i:03},{bits(i)[k]}" for i in exams])
    write_images(tmp_path, expected)
    assert found(tmp_path) == expected
    manifest = build_manifest(DataOptions(name="folder", root=tmp_path))
    assert (len(set(manifest.groups)), np.bincount(manifest.given_parts).tolist()) == (22, [32, 12])


def test_json_that_maps_names_to_labels_or_classes_to_names(tmp_path):
    expected = {f"{c}/{c}{i}.png": c for c in ("cat", "dog") for i in range(6)}
    write_images(tmp_path, expected)
    (tmp_path / "test.json").write_text(json.dumps({c: [f"{c}/{c}0"] for c in ("cat", "dog")}))
    write_lines(tmp_path / "test.txt", None, ["cat/cat0", "dog/dog0"])
    assert found(tmp_path) == expected
    write_images(tmp_path / "flat", each(str))
    (tmp_path / "flat/truth.json").write_text(json.dumps(each(lambda i: "ab"[i % 2])))
    assert found(tmp_path / "flat") == each(lambda i: "ab"[i % 2])


def test_a_column_of_masks_is_never_the_path_and_unlisted_images_are_no_masks(tmp_path):
    write_images(tmp_path, [f"images/{i}.png" for i in range(10)])
    write_masks(tmp_path, [f"masks/{i}.png" for i in range(10)])
    write_lines(tmp_path / "t.csv", "file,b,label", [f"masks/{i}.png,images/{i}.png,{i % 2}" for i in range(8)])
    expected = {f"images/{i}.png": str(i % 2) for i in range(8)}
    assert found(tmp_path, remarks := Remarks(), csv="t.csv") == expected
    assert sorted(file.reason for file in remarks.left_out) == ["mask"] * 10 + ["unlisted"] * 2
    new = build_manifest(DataOptions(), tmp_path / "t.csv", Precedent(ImageReader()))
    assert new.paths == [tmp_path / name for name in expected]
    write_lines(tmp_path / "t.csv", "file,label", [f"masks/{i}.png,{i % 2}" for i in range(8)])
    assert "names masks, not scans" in stop(tmp_path)


def test_the_notes_give_every_column_a_role(flat):
    write_table(flat, "dx,code,age,sex,fur", lambda i: f"{'ab'[i % 2]},{i % 2},{20 + i},{'FM'[i // 12]},{'xyz'[i % 3]}")
    said = notes(flat)
    for words in (
        "label from 'dx' (its title says so)",
        "'code' (the same as the label)",
        "'age' (numbers)",
        "'sex' (about the patient or the scan)",
        "'fur' (could be a label too)",
    ):
        assert words in said


def test_a_table_may_keep_its_markdown_fence(tmp_path):
    truth = {f"{n}.png": ["benign", "malignant"][n % 2] for n in range(COUNT)}
    write_images(tmp_path, truth)
    (tmp_path / "labels.csv").write_text("\n".join(["```csv", "file,label", *map(",".join, truth.items()), "```\n"]))
    assert found(tmp_path) == truth


@pytest.mark.parametrize(("name", "written"), [("{n}.dcm", "{}"), ("IMG_{n:04}.dcm", "{}"), ("x{n}y.dcm", "p{}")])
def test_a_row_finds_its_patient_in_the_headers_and_not_in_a_running_number(tmp_path, name, written):
    files = {name.format(n=n + 1): n // 2 + 1 for n in range(COUNT)}
    for file, patient in files.items():
        dicom(tmp_path / file, np.ones((8, 8), np.uint16), PatientID=f"P{patient:03}")
    rows = [f"{written.format(patient)},{'ab'[patient % 2]}" for patient in set(files.values())]
    (tmp_path / "labels.csv").write_text("\n".join(["patient,label", *rows]))
    assert found(tmp_path) == {file: "ab"[patient % 2] for file, patient in files.items()}


def test_a_number_that_fits_one_files_name_and_another_files_header_is_not_guessed(tmp_path):
    files = {f"image{n:03}.dcm": n % COUNT + 1 for n in range(1, COUNT + 1)}
    for file, patient in files.items():
        dicom(tmp_path / file, np.ones((8, 8), np.uint16), PatientID=str(patient))
    rows = {file: f"{patient},{'ab'[patient % 2]}" for file, patient in files.items()}
    (tmp_path / "labels.csv").write_text("\n".join(["case,label", *rows.values()]))
    with pytest.raises(ValueError, match=r"fits both the files' names and DICOM's PatientID.*add a column"):
        found(tmp_path)
    (tmp_path / "labels.csv").write_text("\n".join(["file,case,label", *map(",".join, rows.items())]))
    assert found(tmp_path) == {file: "ab"[patient % 2] for file, patient in files.items()}


@pytest.mark.parametrize(
    "names", [("T1_P{:03}", "FLAIR_P{:03}"), ("scan_P{}_v1", "scan_P{}_v2"), ("P{}_a", "P{:03}_b")]
)
def test_a_row_finds_its_patient_anywhere_in_the_names(tmp_path, names):
    truth = {f"{name.format(n)}.png": "ab"[n % 2] for n in range(1, 13) for name in names}
    write_images(tmp_path, truth)
    (tmp_path / "labels.csv").write_text("\n".join(["patient,label", *(f"P{n},{'ab'[n % 2]}" for n in range(1, 13))]))
    assert found(tmp_path) == truth


def test_a_patients_number_is_not_that_of_a_site(tmp_path):
    truth = {f"site{n % 3}/KX{n:03}_{side}.png": "ab"[n % 2] for n in range(1, 13) for side in ("front", "back")}
    write_images(tmp_path, truth)
    (tmp_path / "labels.csv").write_text("\n".join(["patient,label", *(f"{n},{'ab'[n % 2]}" for n in range(1, 13))]))
    assert found(tmp_path) == truth
