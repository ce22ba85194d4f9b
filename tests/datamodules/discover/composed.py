"""Inputs that are composed from independent choices, each with its truth."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import SimpleITK
from PIL import Image

from tests.datamodules.read.scans import dicom

FORMATS = ".png", ".tif", ".nii.gz", ".mha", ".npy", ".img", ".dcm"
VOLUMES = ".nii.gz", ".mha", ".npy", ".img"
ID_FORMS = (
    *("{n}", "{n:03}", "{n:05}", "P{n:03}", "p{n}", "patient_{n:02}", "Patient{n:03}", "sub-{n:02}", "case{n:04}"),
    *("LUNG-{n:04}", "KX{n:03}", "{long}", "{code}"),
)
ID_TITLES = "patient_id", "Patient", "subject", "MRN", "Hospital number", "Clinic ID", "case", "ID", "Kennung"
NAMES_WITH_ID = "{id}_{k}", "{id}_{view}", "{id}-slice{k:02}", "{sequence}_{id}", "{id}_{sequence}", "scan_{id}_v{k}"
NAMES_IN_FOLDER = "{k}", "img{k:03}", "{view}", "{sequence}", "{id}_{k}", "IMG_{count:04}"
NAMES_WITHOUT_ID = "IMG_{count:04}", "{count}", "image{count:03}", "{hash}"
MASK_WORDS = "mask", "seg", "segmentation", "gt", "roi", "Contours", "label", "annotation", "outline"
MASK_PLACES = None, None, "suffix", "prefix", "subfolder", "tree", "tree and suffix"
SHAPES = "class folders", "row per image", "row per patient", "long", "readers", "findings"
CLASSES = ("benign", "malignant"), ("AD", "CN", "MCI"), ("0", "1"), ("glioma", "meningioma"), ("no", "yes")
LABEL_TITLES = "label", "diagnosis", "Class", "Pathology", "grade", "Final diagnosis", "Result", "tumour_type"
FINDINGS = "Effusion", "Dry eye", "Support Device", "Nodule", "Age-related change", "Edema"
FILE_TITLES = "file", "filename", "image", "path", "Image Index", "scan"
DISTRACTORS = {
    "year": (("year", "Year of scan"), lambda rng: rng.randint(2016, 2021)),
    "site": (("site", "Hospital", "centre"), lambda rng: f"S{rng.randint(1, 4):02}"),
    "date": (("date", "StudyDate"), lambda rng: f"2020-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"),
    "reader": (("reader", "Radiologist"), lambda rng: f"R{rng.randint(1, 5)}"),
    "arm": (("arm", "group"), lambda rng: rng.choice(["placebo", "treatment"])),
    "age": (("age", "Patient Age"), lambda rng: rng.randint(30, 85)),
    "sex": (("sex", "Gender"), lambda rng: rng.choice("MF")),
}
VARY_BY_VISIT = {title for name in ("year", "date", "reader") for title in DISTRACTORS[name][0]}


@dataclass
class Scan:
    patient: int
    label: str | frozenset[str]  # A class, or the findings that are present.
    cells: dict[str, object]
    path: Path = Path()
    mask: Path | None = None
    sequence: str = ""


@dataclass
class Composed:
    choices: dict[str, object] = field(default_factory=dict)
    scans: list[Scan] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)

    @property
    def sequences(self):
        """Those that most patients have are one sample, if the label is the patient's. No picture is left out."""
        patients, counts = {scan.patient for scan in self.scans}, Counter(scan.sequence for scan in self.scans)
        shared = [name for name, count in counts.items() if 2 * count > len(patients)]
        has_one_label = len({(scan.patient, scan.label) for scan in self.scans}) == len(patients)
        loses_pictures = self.choices["format"] not in VOLUMES and len(shared) < len(counts)
        return shared if len(counts) > 1 and has_one_label and not loses_pictures else []


def write(path, values, **header):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".dcm":
        dicom(path, values, **header)
    elif path.suffix == ".npy":
        np.save(path, values.T)
    elif path.suffix == ".mha":
        image = SimpleITK.GetImageFromArray(values.T)
        image.SetSpacing((1, 1, 4))
        SimpleITK.WriteImage(image, path)
    elif path.suffix in (".gz", ".img"):
        kind = nibabel.Nifti1Image if path.suffix == ".gz" else nibabel.AnalyzeImage
        nibabel.save(kind(values, np.diag([1.0, 1, 4, 1])), path)
    else:
        Image.fromarray(values).save(path)


class Composer:
    def __init__(self, root, seed):
        self.root, self.rng, self.noise = root, random.Random(seed), np.random.default_rng(seed)
        self.truth = Composed()
        self.suffix = self.choose("format", FORMATS)
        self.place = self.choose("place of id", ["name", "folder", "column", *["header"] * 3 * (self.suffix == ".dcm")])
        # A row for each patient cannot also say which files are theirs.
        self.shape = self.choose("table", [s for s in SHAPES if (s, self.place) != ("row per patient", "column")])

    def choose(self, name, choices):
        self.truth.choices[name] = self.rng.choice(choices)
        return self.truth.choices[name]

    def spell_ids(self, count):
        """Returns each patient's id as the files have it, and as the table has it."""
        form, first = self.choose("id", ID_FORMS), self.choose("first number", [0, 1, 1, 101, None])
        numbers = self.rng.sample(range(1, 900), count) if first is None else range(first, first + count)
        fields = [
            {"n": n, "long": self.rng.randrange(13 * 10**8, 19 * 10**8), "code": f"{self.rng.getrandbits(32):08x}"}
            for n in numbers
        ]
        ids = [form.format(**values) for values in fields]
        unpadded = [(form.partition(":")[0].rstrip("}") + "}").format(**values) for values in fields]
        spellings = {"same": ids, "unpadded": unpadded, "other case": list(map(str.swapcase, ids))}
        spellings["number"] = list(map(str, numbers)) if "{n" in form else ids
        return ids, spellings[self.choose("id in table", ["same", *spellings])], unpadded

    def draw_labels(self, count):
        """Each class or finding gets a fair share, so that a split exists."""
        if self.truth.findings:
            columns = [self.rng.sample(range(count), count) for _ in self.truth.findings]
            marks = ([rank < 0.45 * count for rank in ranks] for ranks in zip(*columns, strict=True))
            return [frozenset(itertools.compress(self.truth.findings, row)) for row in marks]
        return self.rng.sample(list(itertools.islice(itertools.cycle(self.choose("classes", CLASSES)), count)), count)

    def draw_scans(self, count):
        if self.shape in ("long", "findings"):
            self.truth.findings = self.rng.sample(FINDINGS, self.rng.randint(3, 4))
        sizes = self.choose("scans of a patient", [(1,), (2,), (2,), (3,), (1, 2, 3)])
        patients = [patient for patient in range(count) for _ in range(sizes[patient % len(sizes)])]
        is_of_patient = self.shape == "row per patient" or self.choose("label of", ["patient", "scan"]) == "patient"
        labels = self.draw_labels(count if is_of_patient else len(patients))
        names = self.rng.sample(list(DISTRACTORS), self.rng.randint(0, 4))
        names = [name for name in names if (name, self.shape) != ("reader", "readers")]
        draws = {self.rng.choice(DISTRACTORS[name][0]): DISTRACTORS[name][1] for name in names}
        self.truth.choices["distractors"] = list(draws)
        cells = [{title: draw(self.rng) for title, draw in draws.items()} for _ in range(count)]
        has_visits = self.shape != "row per patient" and self.choose("visits", [False, True])
        of_visit = [title for title in draws if has_visits and title in VARY_BY_VISIT]
        for at, patient in enumerate(patients):
            varied = {title: draws[title](self.rng) for title in of_visit}
            self.truth.scans.append(Scan(patient, labels[patient if is_of_patient else at], cells[patient] | varied))

    def name_files(self, ids, unpadded):
        forms = {"name": NAMES_WITH_ID, "folder": NAMES_IN_FOLDER}.get(self.place, NAMES_WITHOUT_ID)
        form = self.choose("name", forms)
        is_uneven = self.place == "name" and self.choose("padding varies", [False] * 4 + [True])
        place, word = self.choose("masks", MASK_PLACES), self.choose("mask word", MASK_WORDS)
        top = self.choose("top", ["images", "scans"] if "tree" in str(place) else ["", "images"])
        mask_suffix = ".png" if self.suffix == ".dcm" else self.suffix
        counts = self.rng.sample(range(1, len(self.truth.scans) + 1), len(self.truth.scans))
        counts = sorted(counts) if self.choose("counted by patient", [True, False]) else counts
        between = self.choose("folders between", ["", "", "", "site{site}", "{year}"])
        for patient, scans in itertools.groupby(self.truth.scans, lambda scan: scan.patient):
            origin = between.format(site=self.rng.randint(1, 3), year=self.rng.randint(2018, 2021))
            for k, scan in enumerate(scans):
                name = form.format(
                    id=(unpadded if is_uneven and k else ids)[patient],
                    k=k + 1,
                    view=("front", "side", "oblique")[k],
                    sequence=("T1", "FLAIR", "T2")[k],
                    count=counts.pop(0),
                    hash=f"{self.rng.getrandbits(48):012x}",
                )
                scan.sequence = ("t1", "flair", "t2")[k] if "sequence" in form else ""
                in_class = self.root / (scan.label if self.shape == "class folders" else "")
                inner = Path(origin, ids[patient] if self.place == "folder" else "")
                folder = in_class / top / inner
                scan.path = folder / f"{name}{self.suffix}"
                mask = {
                    "suffix": folder / f"{name}_{word}",
                    "prefix": folder / f"{word}_{name}",
                    "subfolder": folder / word / name,
                    "tree": in_class / word / inner / name,
                    "tree and suffix": in_class / word / inner / f"{name}_{word}",
                }.get(place)
                scan.mask = mask and Path(f"{mask}{mask_suffix}")

    def write_files(self, ids):
        shape = (20, 20, 4) if self.suffix in VOLUMES else (24, 24)
        axes = np.meshgrid(*[np.linspace(-1, 1, side) for side in shape], indexing="ij")[:2]
        bodies = self.noise.random((len(ids), 4, 4, *shape[2:])).repeat(shape[0] // 4, 1).repeat(shape[1] // 4, 2)
        likeness = self.choose("a patient's scans are alike", [0.0, 0.5])
        empty, values = self.choose("empty masks", [0, 0, 0.3]), self.choose("mask values", [(1,), (255,), (1, 2)])
        white, kind = (255, np.uint8) if self.suffix == ".png" else (3000, np.int16 if len(shape) == 3 else np.uint16)
        for at, scan in enumerate(self.truth.scans):
            texture = likeness * bodies[scan.patient] + (1 - likeness) * self.noise.random(shape)
            header = {"SeriesInstanceUID": f"1.2.3.{at + 1}"}
            header |= {"PatientID": ids[scan.patient]} if self.place == "header" else {}
            write(scan.path, (white * texture * (np.hypot(*axes) < 1.1)).astype(kind), **header)
            if scan.mask:
                distance = np.hypot(*(axis - self.rng.uniform(-0.3, 0.3) for axis in axes))
                mask, radius = np.zeros(shape, np.uint8), self.rng.uniform(0.3, 0.6)
                for ring, value in enumerate(values if self.rng.random() >= empty else (), 1):
                    mask[distance < radius / ring] = value
                write(scan.mask, mask)

    def keys_of_rows(self, ids):
        """Returns a scan for each row, with the cells that say what the row is about."""
        scans, id_title = self.truth.scans, self.choose("id title", ID_TITLES)
        if self.shape == "row per patient":
            return [(scan, {id_title: ids[patient]}) for patient, scan in {s.patient: s for s in scans}.items()]
        ways = {"path": lambda path: path.relative_to(self.root).as_posix()}
        if len({scan.path.name for scan in scans}) == len(scans):
            ways |= {"name": lambda path: path.name, "stem": lambda path: path.name.removesuffix(self.suffix)}
        way, title = ways[self.choose("file in table", list(ways))], self.choose("file title", FILE_TITLES)
        has_id = self.place == "column" or self.choose("id in table too", [False, True])
        has_masks = scans[0].mask and self.choose("masks in table", [False, False, True])
        rows = [(scan, {title: way(scan.path)} | ({id_title: ids[scan.patient]} if has_id else {})) for scan in scans]
        return [(scan, keys | ({"ground": ways["path"](scan.mask)} if has_masks else {})) for scan, keys in rows]

    def labels_of_rows(self, scan, title, marks, is_packed):
        if self.shape == "findings" and is_packed:
            return [{title: "|".join(sorted(scan.label)) or "No Finding"}]
        if self.shape == "findings":
            return [{finding: marks[finding in scan.label] for finding in self.truth.findings}]
        if self.shape == "long":
            return [{"finding": finding, "value": marks[finding in scan.label]} for finding in self.truth.findings]
        if self.shape == "readers":
            votes = [scan.label, scan.label, self.rng.choice(self.truth.choices["classes"])]
            said = dict(zip("ABC", self.rng.sample(votes, 3), strict=True))
            rows = [{"rater": name, title: vote} for name, vote in said.items()]
            return [{f"reader_{name}": vote for name, vote in said.items()}] if is_packed else rows
        return [{} if self.shape == "class folders" else {title: scan.label}]

    def write_table(self, ids):
        if self.shape == "class folders" and self.place != "column" and not self.truth.scans[0].cells:
            return
        title = self.choose("label title", LABEL_TITLES)
        marks = self.choose("marks", [(0, 1), ("no", "yes"), (False, True)])
        is_packed = self.choose("packed", [False, False, True])  # Findings share a cell, or readers share a row.
        rows = [
            keys | labels | scan.cells
            for scan, keys in self.keys_of_rows(ids)
            for labels in self.labels_of_rows(scan, title, marks, is_packed)
        ]
        frame = pd.DataFrame(self.rng.sample(rows, len(rows)) if self.choose("shuffled", [False, True]) else rows)
        frame = frame[[frame.columns[0], *self.rng.sample(list(frame.columns[1:]), frame.shape[1] - 1)]]
        path = self.root / self.choose("table file", ["labels.csv", "metadata.csv", "clinical.xlsx", "data.json"])
        if path.suffix == ".json":
            frame.to_json(path, orient="records")
        else:
            (frame.to_csv if path.suffix == ".csv" else frame.to_excel)(path, index=False)


def compose(root, seed):
    """Writes one input under `root`, and returns the truth about it."""
    composer = Composer(root, seed)
    count = composer.choose("patients", [12, 12, 14, 16, 20, 32])
    in_files, in_table, unpadded = composer.spell_ids(count)
    composer.draw_scans(count)
    composer.name_files(in_files, unpadded)
    composer.write_files(in_files)
    composer.write_table(in_table)
    return composer.truth
