"""Patients are found wherever their ids are, and nowhere else. No file is written: the search needs only a source."""

import hashlib
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataOptions, Source
from datamodules.columns import TEST, TRAIN
from datamodules.discover.groups.finding import describe_groups, with_groups
from datamodules.discover.groups.names import known_id
from datamodules.discover.groups.unused import require_no_leaking_key
from datamodules.options import Columns

ROOT = Path("/scans")
SURNAMES = [first + last for first in ("Ber", "Kow", "Mül", "Sato", "Oko", "Lind") for last in ("g", "a", "ler", "ski")]


def source_of(paths, labels, columns=None, looks=None, splits=None):
    """The pictures are noise, unless `looks` gives the rows that resemble each other."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(len(paths), 1, 16, 16))
    if looks is not None:
        images = (
            images + 2 * images[np.unique(looks, return_index=True)[1]][np.unique(looks, return_inverse=True)[1]]
        ) // 3
    classes, numbers = np.unique(labels, return_inverse=True)
    return Source(
        images=images.astype(np.uint8),
        digests=rng.integers(2**63, size=len(paths)).astype(np.uint64),
        labels=numbers,
        classes=classes.tolist(),
        paths=[ROOT / path for path in paths],
        columns={title: list(map(str, cells)) for title, cells in (columns or {}).items()},
        splits=splits,
    ).as_manifest(DataOptions())


def groups_of(source, **options):
    return with_groups(replace(source, options=DataOptions(**options)), ROOT).groups


def partition(keys):
    first = {}
    return [first.setdefault(row if key is None else str(key), row) for row, key in enumerate(keys)]


def study(pattern, patients=24, each=4, by_image=False, **more):
    """A source, and each image's patient. Labels are drawn for each patient, or `by_image`."""
    rng = np.random.default_rng(1)
    rows = [(p, i) for p in range(patients) for i in range(each)]
    drawn = rng.permutation(len(rows) if by_image else patients) % 2
    labels = [["benign", "malignant"][drawn[row if by_image else p]] for row, (p, _) in enumerate(rows)]
    paths = [
        pattern.format(
            c=c,
            p=p,
            i=i,
            n=n,
            big=8812 + 37 * p,
            side=["left", "right"][i % 2],
            view=["CC", "MLO"][i // 2 % 2],
            visit=i // 2,
            part=["WRIST", "ELBOW"][i // 2 % 2],
            name=SURNAMES[p % 24],
            hash=hashlib.md5(bytes(p)).hexdigest()[:10],
            uuid=uuid.uuid5(uuid.NAMESPACE_OID, str(p)),
            own=hashlib.md5(bytes(n)).hexdigest(),
        )
        for n, ((p, i), c) in enumerate(zip(rows, labels, strict=True))
    ]
    return source_of(paths, labels, **more), [p for p, _ in rows]


IDS = [
    "{c}/P{p:03}_{i}.png",
    "{c}/sub-{p:03}_slice-{i}.png",
    "{c}/slice{i}_P{p:03}.png",
    "{c}/{p:08}_{i:03}.png",
    "{p}_{side}_{view}.jpeg",
    "{c}/{c}-{big}-{i}.jpeg",
    "{c}/P{p:02}S{i:02}.png",
    "{c}/{side}_{big}_{view}.png",
    "{c}/{hash}_{i}.png",
    "{c}/{uuid}-{i}.png",
    "{c}/covid19_D1-{p:04}_{i}.png",
    "{c}/A{p}_2021030{i}1_1.png",
    "{c}/患者{p}_{i}.png",
    "{c}/{big}/{own}.png",
    "{c}/{name}/{i}.png",
    "{c}/batch_{visit}/Tier {p}/{i}.png",
    "{c}/P{p:02}_visit{visit}/{i}.png",
    "{part}/patient{p:05}/study1_{c}/image{i}.png",
    "{part}/{p:05}/study1/image{i}.png",
    "{c}/{big}/1.2.840.1.{p}.{visit}/{i}.png",
    "{big}/{c}/{big}_idx5_x{i}1_y1101.png",
    "{c}/{p}_jpg.rf.{own}.jpg",
    "{c}/v_{c}_g{p:02}_c{visit}/img_{i}.jpg",
]


@pytest.mark.parametrize("by_image", [False, True])
@pytest.mark.parametrize("pattern", IDS)
def test_ids_in_paths(pattern, by_image):
    source, patients = study(pattern, by_image=by_image)
    assert partition(groups_of(source)) == partition(patients)


@pytest.mark.parametrize(
    "pattern", ["{side}/{view}/{p}.png", "{c}/{view}_{side}_{p}.png", "{c}/{name}_{i}.png", "{c}/{i:02}_{big}.png"]
)
def test_ids_that_only_the_labels_reveal(pattern):
    source, patients = study(pattern, each=12 if "i:" in pattern else 4)
    assert partition(groups_of(source)) == partition(patients)


def test_a_few_sites_before_the_id_are_not_the_groups():
    paths = [f"ADNI_{p % 4:03}_S_{295 + 13 * p:04}_{i}.png" for p in range(20) for i in range(3)]
    source = source_of(paths, ["ab"[n // 3 % 2] for n in range(60)])
    assert groups_of(source) == [path[:-6] for path in paths]


def test_barcodes_after_a_random_word():
    codes = [f"{a}{b}{c}7" for a in "3A" for b in "0CK" for c in "1B2Z"]
    words = iter(np.random.default_rng(0).choice(list("GHKLMNPQRSTVWY"), (96, 12)))
    paths = [f"{'xy'[n % 2]}/blk-{''.join(next(words))}-XX-{code}-01Z.png" for n, code in enumerate(codes * 4)]
    assert groups_of(source_of(paths, [path[0] for path in paths])) == codes * 4


def test_ids_that_only_the_pictures_reveal():
    paths = [f"{c}/{p}.png" for c in ("before", "after") for p in range(30)]
    labels, patients = [path.split("/")[0] for path in paths], [*range(30)] * 2
    assert not any(groups_of(source_of(paths, labels)))
    assert partition(groups_of(source_of(paths, labels, looks=patients))) == partition(patients)


@pytest.mark.parametrize(
    "name",
    [
        lambda c, n: f"{c}/{c} ({n}).png",
        lambda c, n: f"{c}/{c.upper()}-{n}.png",
        lambda c, n: f"{c}/{n:04}.png",
        lambda c, n: f"{c}/{n}_{c}.png",
        lambda c, n: f"{c}/class{len(c)}_{n:04}.png",
        lambda c, n: f"{c}/{c}_{n}.png" if n % 20 else f"{c}/ILSVRC2012_val_{n:08}.png",
        lambda c, n: f"{c}/frame_{30 * n:06}.png",
        lambda c, n: f"{c}/part_{n % 7}/IMG_{n}.png",
        lambda c, n: f"{c}/{[40, 100, 200, 400][n % 4]}X/{n}.png",
        lambda c, n: f"{c}/m{n % 3} ({n}).png",
        lambda c, n: f"{c}/{hashlib.md5(f'{c}{n}'.encode()).hexdigest()}.png",
        lambda c, n: f"{c}/{hashlib.md5(f'{c}{n}'.encode()).hexdigest()[:6]}.png",
        lambda c, n: "{0}/{1:.2}/{1}.png".format(c, hashlib.md5(f"{c}{n}".encode()).hexdigest()),
        lambda c, n: f"{c}/{uuid.uuid5(uuid.NAMESPACE_OID, f'{c}{n}')}.png",
        lambda c, n: f"{c}/IMG_20230{len(c)}{1 + n // 9:02}_12{n % 60:02}{n % 7:02}.jpg",
        lambda c, n: f"{c}/Screenshot 2023-0{len(c)}-{1 + n // 9:02} at 9.{n % 60:02}.15.png",
        lambda c, n: f"{c}/2023/05/{1 + n // 9:02}/{n}.png",
        lambda c, n: f"{c}/{1672531200 + n // 3}_{n % 3}.png",
    ],
)
def test_names_without_patients(name):
    rows = [(c, n) for c, count in (("ill", 200), ("well", 90)) for n in range(count)]
    source = source_of([name(c, n) for c, n in rows], [c for c, _ in rows])
    assert not any(groups_of(source))
    assert describe_groups(source, True).startswith("No patient ids were found")


def test_a_key_is_the_id_as_written_wherever_the_images_lie():
    source, patients = study("{c}/sub-{p:03}_slice-{i}.png")
    grouped = with_groups(source, ROOT)
    assert grouped.groups == [f"sub-{p:03}" for p in patients]
    part = source_of([f"new/2024/{path.name}" for path in source.paths[:20]], ["benign"] * 20)
    assert groups_of(part) == grouped.groups[:20]
    said = "The images are grouped by the patient id in the file names{}: 24 groups."
    assert describe_groups(grouped, True) == said.format(" (sub-000 for sub-000_slice-0.png)")
    assert describe_groups(grouped, False) == said.format("")
    assert not any(groups_of(source, find_groups=False))


def test_a_known_id_is_recognised_in_a_single_path():
    known = {"sub-012", "P7", "3", "8812"}
    found = {"a/sub-012_x.png": "sub-012", "leftP7/slice2_P7L.png": "P7", "CNV-8812-4.png": "8812", "3/1.png": "3"}
    found |= dict.fromkeys(["P70_1.png", "55_3.png", "55_3_a.png", "3.png", "sub-0123_1.png"])
    assert {path: known_id(ROOT / path, ROOT, known) for path in found} == found


def test_small_classes_long_clips_and_mixed_names():
    rows = [(f"common/v{p}_frame{i}.png", f"v{p}") for p in range(12) for i in range(600 if p == 3 else 5)]
    rows += [(f"rare/NORMAL2-IM-{p:04}-{i:04}.png", p) for p in (70, 71) for i in range(50)]
    source = source_of([path for path, _ in rows], [path.split("/")[0] for path, _ in rows])
    assert partition(groups_of(source)) == partition([key for _, key in rows])


def test_a_few_patients_with_a_second_image():
    paths = [f"{p:08}_{i:03}.png" for p in range(60) for i in range(1 + (p < 3))]
    keys = groups_of(source_of(paths, ["a", "b"] * 31 + ["a"]))
    assert partition(keys) == partition([path[:8] for path in paths])


def test_a_letter_that_goes_with_the_class_is_part_of_the_id():
    paths = [f"{letter}{p:02}_{i}.png" for letter in "CD" for p in range(12) for i in range(2)]
    assert groups_of(source_of(paths, [path[0] for path in paths])) == [path[:3] for path in paths]


def test_ids_that_start_again_in_the_test_folder_may_be_other_patients():
    def given_split(first):
        rows = [(s, p, i + first * (s == "test")) for s in ("train", "test") for p in range(12) for i in range(2)]
        paths, labels = [f"{s}/{p}_{i}.png" for s, p, i in rows], ["ab"[p % 2] for _, p, _ in rows]
        return source_of(paths, labels, splits=np.array([TRAIN] * 24 + [TEST] * 24))

    shared = [str(n // 2 % 12) for n in range(48)]
    assert groups_of(given_split(first=2)) == shared  # the images' numbers go on, so these are the same patients
    with pytest.raises(ValueError, match=r"data\.same_patients=true"):
        groups_of(given_split(first=0))
    assert groups_of(given_split(first=0), same_patients=True) == shared
    assert len(set(groups_of(given_split(first=0), same_patients=False))) == 24


def test_an_id_that_names_its_split_is_no_other_splits():
    rows = [(s, p, i) for s in ("train", "test") for p in range(12) for i in range(2)]
    paths, labels = [f"{s}/{s}_{p}/{i}.png" for s, p, i in rows], ["ab"[p % 2] for _, p, _ in rows]
    keys = groups_of(source_of(paths, labels, splits=np.array([TRAIN] * 24 + [TEST] * 24)))
    assert partition(keys) == partition(np.arange(48) // 2)


def test_sequences_share_their_numbers_and_sources_do_not():
    def groups(numbers_of):
        paths = [f"{word}_{n:03}.png" for word, numbers in numbers_of.items() for n in numbers]
        return groups_of(source_of(paths, np.random.default_rng(0).choice(["ill", "well"], len(paths))))

    numbers = {"T1": range(30), "FLAIR": range(30), "T2": range(0, 30, 3)}
    assert partition(groups(numbers)) == partition([n for found in numbers.values() for n in found])
    assert not any(groups({"north": range(40), "south": range(25)}))


def test_numbers_that_repeat_as_no_measurement_does_are_asked_about():
    numbers = np.random.default_rng(0).permutation(np.arange(101, 121).repeat(2))
    source = source_of([f"{n}.png" for n in range(40)], ["a", "b"] * 20, {"Kennung": numbers})
    with pytest.raises(ValueError, match=r"data\.columns\.group=Kennung"):
        groups_of(source)


def attributes(count):
    rng = np.random.default_rng(2)
    return {
        "Alter": rng.integers(20, 70, count),
        "Gerät": rng.choice([f"CT {n}" for n in range(3)], count),
        "Dicke": rng.integers(5, 30, count) / 10,
        "Datum": [f"2021-03-{day:02}" for day in rng.integers(1, 29, count)],
        "Ort": rng.choice(SURNAMES[:14], count),
        "Schicht": np.arange(count) % 12,
    }


@pytest.mark.parametrize(
    ("title", "form", "by_image"),
    [
        ("患者", "A{:04}", True),
        ("Nr", "{}", True),
        ("Animal ID", "{}7", True),
        ("Tier", "{}7", False),
        ("Wer", "", False),
    ],
)
def test_a_column_of_any_title(title, form, by_image):
    patients = np.arange(96) // 4
    ids = [form.format(p) or SURNAMES[p] for p in patients]
    studies = [f"S{n // 2:05}" for n in range(96)]
    columns = {**attributes(96), "Untersuchung": studies, title: ids}
    source, _ = study("{own}.png", by_image=by_image, columns=columns)
    grouped = with_groups(source, ROOT)
    assert (grouped.groups, grouped.grouped_by) == (ids, [f"the column {title!r}"])
    assert title not in grouped.columns


def test_attributes_are_no_ids_even_if_they_show_in_the_pictures():
    columns = attributes(400)
    labels = np.arange(400) % 5 < 2
    columns["Unterart"] = [f"{'ab'[int(label)]}{'xyz'[n % 3]}" for n, label in enumerate(labels)]
    source = source_of([f"{n}.png" for n in range(400)], labels.astype(str), columns, looks=columns["Gerät"])
    assert not any(groups_of(source))


def test_an_age_does_not_borrow_the_evidence_for_the_patient():
    patients = np.random.default_rng(0).permutation(600) // 2
    columns = {"Alter": 20 + patients % 50, "Nr": 3 * patients}
    source = source_of([f"{n}.png" for n in range(600)], ["a", "b"] * 300, columns, looks=patients)
    assert groups_of(source) == source.columns["Nr"]


def test_a_folder_joins_the_studies_that_dicom_keeps_apart():
    source, patients = study("{c}/{big}/{n}.dcm", patients=8)
    source = replace(source, patients=[f"dicom-study-{n // 2}" for n in range(32)])
    assert groups_of(source) == [str(8812 + 37 * p) for p in patients]


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(
    st.lists(
        st.lists(st.sampled_from([*"01Pa_-.(/²", "test", "2021-03-04", "ill"]), max_size=9), min_size=1, max_size=40
    )
)
def test_any_names_give_groups_or_a_refusal(pieces):
    paths = [f"{''.join(parts).lstrip('/')}.png" for parts in pieces]
    source = source_of(paths, [["ill", "1"][n % 2] for n in range(len(paths))], {"Nr": [p[:2] for p in paths]})
    try:
        outcome = len(groups_of(source))
    except ValueError as error:
        outcome = str(error)[:15]
    assert outcome in (len(paths), "It is not clear")


def test_a_lesion_ties_the_images_whose_patient_is_missing():
    columns = {"patient": ["7", "7", "NA", "", "", "8"], "lesion_id": ["1", "2", "2", "7", "7", "3"]}
    source = source_of([f"{n}.png" for n in range(6)], list("aaabbb"), columns)
    assert groups_of(source) == ["7", "7", "7", "lesion_id 7", "lesion_id 7", "8"]


@pytest.mark.parametrize(
    ("pattern", "cure", "option"),
    [
        ("{c}/{name}/{n}.png", "data.group_level=2", {"group_level": 2}),
        ("{c}/{name}_{n}.png", r"'data.group_pattern=^\D+'", {"group_pattern": r"^\D+"}),
    ],
)
def test_a_few_names_may_be_patients_or_subtypes(pattern, cure, option):
    source, patients = study(pattern, patients=8)
    with pytest.raises(ValueError, match="not clear whether") as error:
        groups_of(source)
    assert cure in str(error.value)
    assert "data.group_level=0" in str(error.value)
    assert partition(groups_of(source, **option)) == partition(patients)
    assert not any(groups_of(source, group_level=0))


def test_the_number_of_a_sequence_is_no_id():
    for form in "{c}/{s}_{p:03}.png", "{c}/{s}/{p}.png", "{c}/P{p}_{s}.png", "{c}/{s}_case{p}_0.png":
        rows = [(p, s) for p in range(24) for s in ("T1", "T1ce", "T2", "FLAIR")]
        for restart in 24, 12:  # Each class may count from zero.
            paths = [form.format(c="ab"[p // 12], s=s, p=p % restart) for p, s in rows]
            keys = groups_of(source_of(paths, [path[0] for path in paths]))
            assert all(keys), form
            assert partition(keys) == partition([p % restart for p, _ in rows]), form


@pytest.mark.parametrize("where", ["name", "folder", "patient", "Akte"])
def test_one_id_in_several_spellings(where):
    ids = [form.format(p) for p in range(1, 25) for form in ("P{:03}", "P{}", "p-{:02}", "P_{:03}")]
    forms = {"name": "{id}_{n}.png", "folder": "{id}/{n}.png"}
    paths = [forms.get(where, "{n}.png").format(id=key, n=n % 4 if where in forms else n) for n, key in enumerate(ids)]
    source = source_of(paths, ["a", "b"] * 48, None if where in forms else {where: ids})
    assert partition(groups_of(source)) == partition(np.arange(96) // 4)
    assert known_id(ROOT / "P7_1.png", ROOT, {"P007"}) == "P007"


@pytest.mark.parametrize(("step", "by_image"), [(1, False), (7_654_321, False), (7_654_321, True)])
def test_ids_that_look_like_times(step, by_image):
    source, patients = study("{c}/{p}_{i}.png", by_image=by_image)
    paths = [path.with_name(f"{1_400_000_000 + step * (n // 4)}_{n % 4}.png") for n, path in enumerate(source.paths)]
    assert partition(groups_of(replace(source, paths=paths))) == partition(patients)


@pytest.mark.parametrize("title", ["Hospital number", "Clinic ID", "Eye ID", "Site", "Diagnosis no"])
@pytest.mark.parametrize(("form", "patients"), [("H{:05}", 12), ("{}", 24), ("{}31", 40)])
def test_a_title_does_not_hide_an_id(title, form, patients):
    ids = [form.format(n // 4) for n in range(4 * patients)]
    assert groups_of(study("{own}.png", patients=patients, columns={title: ids})[0]) == ids


ATTRIBUTES = {
    "lesion": lambda p: ["nevus", "melanoma", "keratosis", "cyst", "wart", "scar"][p % 6],
    "group": lambda p: f"arm {p % 3}",
    "Group": lambda p: p // 2 % 6,
    "case": lambda p: ["yes", "no"][p // 2 % 2],
    "study_id": lambda p: f"TRIAL-{2019 + p % 3}",
    "rad_id": lambda p: f"R{p // 2 % 15}",
    "Befunder": lambda p: f"B{p // 2 % 6}",
    "site_id": lambda p: f"S{p // 2 % 7:02}",
    "Jahr": lambda p: 2008 + p // 2 % 12,
    "scan date": lambda p: 20230501 + p // 2 % 14,
}


@pytest.mark.parametrize("has_patients", [False, True])
@pytest.mark.parametrize("title", ATTRIBUTES)
def test_an_attribute_is_no_patient(title, has_patients):
    patients = np.arange(240) // 2
    paths = [f"{p}_{n % 2}.png" if has_patients else f"{n}.png" for n, p in enumerate(patients)]
    source = source_of(paths, ["ab"[p % 2] for p in patients], {title: map(ATTRIBUTES[title], patients)})
    assert partition(groups_of(source)) == partition(patients if has_patients else range(240))


@pytest.mark.parametrize("has_patients", [False, True])
@pytest.mark.parametrize(
    "start", ["{year}/", "{year}_", "{site}_", "{site}/", "reader{few}/", "site{many}_", "IMG-202305{day:02}-WA"]
)
def test_years_sites_readers_and_days_in_paths_are_no_patients(start, has_patients):
    patients, paths = np.arange(240) // 2, []
    for n, p in enumerate(patients):
        few = p // 2 % 6
        lead = start.format(year=2015 + few, site=101 + few, few=few, many=p // 2 % 12, day=1 + p % 12)
        paths.append(f"{'ab'[p % 2]}/{lead}" + (f"{p:04}_{n % 2}.png" if has_patients else f"{n:04}.png"))
    keys = groups_of(source_of(paths, [path[0] for path in paths]))
    assert partition(keys) == partition(patients if has_patients else range(240))


def test_a_key_that_the_search_passed_over_stops_the_run():
    patients = np.arange(96) // 12
    columns = {"Clinic ID": [f"C{p}" for p in patients]}
    source = source_of([f"{n}.png" for n in range(96)], ["ab"[p % 2] for p in patients], columns, looks=patients)

    def checked(**columns):
        grouped = with_groups(replace(source, options=DataOptions(columns=Columns(**columns))), ROOT)
        require_no_leaking_key(grouped)
        return grouped

    with pytest.raises(ValueError, match=r"'data\.columns\.group=Clinic ID'.*pass data\.columns\.group=none"):
        checked()
    assert partition(checked(group="Clinic ID").groups) == partition(patients)
    assert not source.remarks.warnings
    assert "like pictures and labels" in checked(group="none").remarks.warnings[0]


def test_the_check_of_keys_does_not_depend_on_the_search():
    source, patients = study("{c}/x{p}y_{i}.png", looks=np.arange(96) // 4)
    with pytest.raises(ValueError, match="a part of the file names"):
        require_no_leaking_key(replace(source, groups=[f"{p}-{n % 2}" for n, p in enumerate(patients)]))
    require_no_leaking_key(with_groups(source, ROOT))
