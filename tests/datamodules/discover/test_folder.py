"""Users' own data: layouts, tables, splits and the cache."""

import logging
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from capsnets import Recipe
from capsnets.training.spec import Choices, FitSpec
from datamodules import Augmentation, DataOptions
from datamodules.discover.files import labelled_files
from datamodules.discover.groups.columns import keys_in
from datamodules.discover.inputs import Files
from datamodules.earlier import format1_files as format1
from datamodules.load.augment import augment
from datamodules.read import archives
from datamodules.remarks import Remarks
from datamodules.split.parts import divide
from datamodules.tables import row_table
from tests.helpers import ROOT, load_folder, patch_picture, write_classes

PARTS = "train", "val", "calibration", "test"


def files_of(data, part):
    return {data.read().paths[row] for row in data.subset(part).leads}


@pytest.fixture
def root(tmp_path):
    return write_classes(tmp_path / "my scans", {"sain": 20, "pneumonie aiguë": 10})


def test_clutter_is_neither_sample_nor_class_and_links_are_followed(root, tmp_path):
    for name in ".DS_Store", "sain/._patient-1.png", "sain/Thumbs.db", "sain/notes.txt", "__MACOSX/sain/a.png":
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("clutter")
    write_classes(root, {".ipynb_checkpoints": 1, "sain/.ipynb_checkpoints": 1, "sain/2020/May": 2}, seed=1)
    (root / "sain" / "elsewhere").symlink_to(write_classes(tmp_path, {"more": 3}, seed=2) / "more")
    (root / "sain" / "loop").symlink_to(root)
    data = load_folder(root)
    assert data.classes == ["pneumonie aiguë", "sain"]
    assert np.bincount(data.read().labels.values).tolist() == [10, 25]
    assert data.channels == 1
    assert "sain (25)" in data.describe()


def test_given_splits_are_kept_and_a_leak_is_excluded(tmp_path, caplog):
    for seed, part in enumerate(["Train", "valid", "test"]):
        write_classes(tmp_path / part, {"a": 4, "b": 4}, seed)
    shutil.copy(tmp_path / "Train/a/patient-0.png", tmp_path / "test/b/copy.png")
    data = load_folder(tmp_path)
    assert {path.parts[-3] for path in files_of(data, "val") | files_of(data, "calibration")} == {"valid"}
    assert (data.subset("train").size, data.subset("test").size) == (8, 8)
    assert row_table(data.split()).query("split == 'excluded'")["path"].tolist() == [str(tmp_path / "test/b/copy.png")]
    assert "1 because a copy of it is in the train split" in caplog.text


def test_a_class_may_be_called_train(tmp_path):
    assert load_folder(write_classes(tmp_path, {"car": 5, "train": 5})).classes == ["car", "train"]


def test_groups_and_copies_stay_on_one_side(tmp_path):
    write_classes(tmp_path, {"a": 60, "b": 30})
    rows = [f"{name}/patient-{i}.png,{name},{name}{i // 3}" for name, n in (("a", 60), ("b", 30)) for i in range(n)]
    for index in range(0, 60, 6):
        Image.open(tmp_path / f"a/patient-{index}.png").convert("RGB").save(tmp_path / f"copy{index}.bmp")
        rows.append(f"copy{index}.bmp,a,")
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,group", *rows]))
    for seed in range(5):
        data = load_folder(tmp_path, split_seed=seed)
        sides = [
            {
                key
                for row in data.subset(part).leads
                for key in (data.read().groups[row], data.read().pictures.digests[row])
            }
            - {None}
            for part in PARTS
        ]
        assert sum(map(len, sides)) == len(set().union(*sides))
        assert data.subset("test").size == pytest.approx(20, abs=4)


def test_any_split_is_a_stratified_partition():
    rng = np.random.default_rng(0)
    for _ in range(100):
        labels = rng.permutation(np.repeat(np.arange(3), rng.integers(3, 80, 3)))
        parts = divide(labels, np.arange(len(labels)), rng.random(len(labels)), [0.2, 0.1])
        for label, count in enumerate(np.bincount(labels)):
            sizes = np.bincount(parts[labels == label], minlength=3)
            assert sizes.min() >= 1
            assert np.abs(sizes[1:] - [0.2 * count, 0.1 * count]).max() <= 1


def test_the_split_follows_content_and_not_names_or_size(root, tmp_path):
    renamed = shutil.copytree(root, tmp_path / "renamed")
    for index, path in enumerate(sorted(renamed.rglob("*.png"), reverse=True)):
        path.rename(path.with_name(f"{index}.png"))
    assert (
        load_folder(root).split().fingerprint
        == load_folder(renamed, image_size=48).split().fingerprint
        != load_folder(root, split_seed=1).split().fingerprint
    )


TABLE = [
    ["path", "label", "group"],
    ["sain/patient-0.png", "sain", "7"],
    ["pneumonie aiguë/patient-1.png", "aiguë, grave", ""],
]


def rows_of(root, version):
    table = root / "labels.csv"
    if version == 1:
        return [(row.path, row.label, row.group) for row in format1.find_samples(root, table)]
    rows = labelled_files(Files(root, table), DataOptions(), Remarks())
    groups = keys_in([next(iter(row.cells.values()), "") for row in rows])
    return [(row.path, row.label, group or None) for row, group in zip(rows, groups, strict=True)]


def spelled(delimiter=",", newline="\n", above=(), header=TABLE[0], path=str):
    rows = [header, *([path(row[0]), *row[1:]] for row in TABLE[1:])]
    lines = [delimiter.join(f'"{cell}"' if delimiter in cell else cell for cell in row) for row in rows]
    return newline.join([*above, lines[0], lines[1], "", delimiter * 2, lines[2], ""])


@pytest.mark.parametrize(
    "content",
    [
        spelled().encode(),
        spelled(";", "\r\n", ["sep=;"]).encode("utf-8-sig"),
        spelled("\t", "\r\n").encode("utf-16"),
        spelled("\t").encode("utf-16-le"),
        spelled(";", "\r").encode("cp1252"),
        spelled(above=['Scans of "2020, all', ""], header=[" File Name", "LABEL ", "Patient ID"]).encode(),
        spelled(path=lambda path: ".\\" + path.replace("/", "\\")).encode(),
        spelled(path=lambda path: "C:\\Users\\me\\my scans\\" + path.upper().replace("/", "\\")).encode(),
        spelled(path=lambda path: path.replace("ë", "e\u0308")).encode(),
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_tables_as_spreadsheets_save_them(root, content, version):
    (root / "labels.csv").write_bytes(content)
    assert rows_of(root, version) == [(root / path, label, group or None) for path, label, group in TABLE[1:]]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a.png,sain", "names no file"),
        ("path,label\n", "no rows"),
        ("title\npath,label\na.png,x\nb.png,", "line 4: its label is missing"),
        ("path,label\na.png,x,y", "line 2: it has more cells"),
        ("path,label,split\na.png,x,trian", "line 2: the split is 'trian'"),
    ],
)
def test_a_bad_table_names_its_line(root, text, said):
    (root / "labels.csv").write_text(text)
    with pytest.raises(ValueError, match=said):
        load_folder(root / "labels.csv")


@pytest.mark.parametrize("version", [1, 2])
def test_one_value_in_several_spellings_is_one_value(root, caplog, version):
    for name in "abc":
        shutil.copy(root / "sain/patient-0.png", root / f"{name}.png")
    rows = "a.png;Sain;1200", "b.png; sain.;1200,0", "c.png;\uff33ain;1.20E+03"
    (root / "labels.csv").write_text("\n".join(["path;label;group", *rows]), encoding="utf-8")
    assert {row[1:] for row in rows_of(root, version)} == {("Sain", "1200")}
    assert version == 1 or "more than one way" in caplog.text


def test_damaged_tables_are_read_or_refused(root):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(300):
        content = bytearray(spelled().encode(rng.choice(["utf-8", "utf-16"])))
        for position in rng.integers(len(content), size=3):
            content[position] = rng.choice([0, 10, 13, 34, 44, 47, 92, rng.integers(256)])
        (root / "labels.csv").write_bytes(content)
        try:
            outcomes.add(all(label for _, label, _ in rows_of(root, 2)))
        except ValueError as error:
            outcomes.add("refused" if "labels.csv" in str(error) else error)
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize(
    ("counts", "said"), [({}, "holds no images"), ({"a": 5}, "only one class"), ({"a": 9, "b": 2}, "'b' is too small")]
)
def test_too_little_data_is_named(tmp_path, counts, said):
    with pytest.raises(ValueError, match=said):
        load_folder(write_classes(tmp_path, counts))


def test_all_unreadable_files_are_named_and_can_be_skipped(root, caplog):
    (root / "sain/cut.png").write_bytes((root / "sain/patient-0.png").read_bytes()[:200])
    (root / "sain/empty.dcm").touch()
    with pytest.raises(ValueError, match=r"(?s)skip_unreadable.*cut\.png.*empty\.dcm"):
        load_folder(root)
    assert len(load_folder(root, skip_unreadable=True).read().labels.values) == 30
    assert "empty.dcm" in caplog.text


def test_the_cache_is_mapped_reused_and_renewed(root, tmp_path, monkeypatch):
    def loaded():
        return load_folder(root, cache_dir=tmp_path / "cache")

    before = sorted(root.rglob("*"))
    first = loaded()
    assert isinstance(first.read().pictures.images, np.memmap)
    assert sorted(root.rglob("*")) == before  # so a read-only folder works
    with monkeypatch.context() as patch:
        patch.setattr("datamodules.read.image.ImageReader.scan", None)
        assert loaded().split().fingerprint == first.split().fingerprint

    path = first.read().paths[0]
    stamp = path.stat()
    Image.new("RGB", (40, 40), "red").save(path)
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert loaded().read().pictures.images[0, :, 0, 0].tolist() == [255, 0, 0]

    (cached,) = (tmp_path / "cache").rglob("images.u8")
    os.truncate(cached, 10)
    assert loaded().read().pictures.images[0, :, 0, 0].tolist() == [255, 0, 0]


def test_two_processes_prepare_one_cache(tmp_path):
    root = write_classes(tmp_path / "set", {"a": 300, "b": 300})
    program = (
        "import sys; from datamodules import *; print(flush=True); input()\n"
        "print(ImageDataModule(DataOptions(name='folder', root=sys.argv[1])).read().pictures.images.sum())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", program, root], cwd=ROOT, **pipes) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    expected = load_folder(root, cache_dir=tmp_path / "own").read().pictures.images.sum()
    assert [int(process.communicate(timeout=120)[0]) for process in processes] == [expected] * 2


def test_a_zip_reads_like_its_folder_unless_it_is_unsafe(root, tmp_path, monkeypatch):
    archive = tmp_path / "set.zip"
    shutil.make_archive(tmp_path / "set", "zip", tmp_path, root.name)
    assert load_folder(archive).split().fingerprint == load_folder(root).split().fingerprint
    (tmp_path / "cut.zip").write_bytes(archive.read_bytes()[:-200])
    with pytest.raises(ValueError, match="cut short"):
        load_folder(tmp_path / "cut.zip")
    for name in "../escaped.png", f"{tmp_path}/escaped.png", "a\\..\\..\\escaped.png":
        with zipfile.ZipFile(tmp_path / "bad.zip", "w") as bad:
            bad.writestr(name, "x")
        with pytest.raises(ValueError, match="outside its folder"):
            load_folder(tmp_path / "bad.zip", cache_dir=tmp_path / "cache")
    assert not list(tmp_path.rglob("escaped.png"))
    monkeypatch.setattr(archives, "MOST_BYTES", 1000)
    with pytest.raises(ValueError, match="unpacks to more"):
        load_folder(archive, cache_dir=tmp_path / "cache")


def medmnist():
    rng, arrays = np.random.default_rng(0), {}
    for part, count in ("train", 12), ("val", 6), ("test", 4):
        arrays[f"{part}_labels"] = np.arange(count, dtype=np.uint8)[:, None] % 2
        arrays[f"{part}_images"] = np.stack([patch_picture(rng, i % 2) for i in range(count)])
    return arrays


def test_medmnist_keeps_its_splits(tmp_path):
    np.savez_compressed(tmp_path / "chest.npz", **medmnist())
    for place in tmp_path, tmp_path / "chest.npz":
        data = load_folder(place, image_size=40)
        images, labels = data.subset("test").take(slice(None))
        assert np.array_equal((255 * images[:, 0]).round(), medmnist()["test_images"])
        assert (labels.tolist(), data.subset("train").size) == ([0, 1, 0, 1], 12)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"train_labels": np.zeros((12, 14))}, "different numbers of labels"),
        ({"train_images": np.zeros((12, 8, 8, 8))}, "mixes images and volumes"),
        ({"train_labels": np.array([pickle.loads] * 12)}, "not an array of numbers"),
    ],
)
def test_other_npz_files_are_refused(tmp_path, change, said):
    np.savez(tmp_path / "other.npz", **medmnist() | change)
    with pytest.raises(ValueError, match=said):
        load_folder(tmp_path / "other.npz")


def test_damaged_npz_files_are_read_or_refused(tmp_path):
    np.savez(tmp_path / "set.npz", **medmnist())
    whole, rng, refused = (tmp_path / "set.npz").read_bytes(), np.random.default_rng(0), 0
    for attempt in range(60):
        content = bytearray(whole)
        content[rng.integers(400) * (-1) ** attempt] ^= 1 << rng.integers(8)
        (tmp_path / "set.npz").write_bytes(content)
        try:
            assert load_folder(tmp_path / "set.npz").subset("train").size > 0
        except (ValueError, OSError):
            refused += 1
    assert refused >= 10


def test_options_that_reshape_a_set(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    root = write_classes(tmp_path, {"a": 40, "b": 20, "c": 10})
    data = load_folder(root, exclude_classes=["b"], train_size=15, class_weighting=True)
    assert (data.classes, data.subset("train").labels.bincount().tolist(), data.subset("excluded").size) == (
        ["a", "c"],
        [12, 3],
        4,
    )
    assert FitSpec.resolve(Choices(model={}, recipe=Recipe()), data.split()).class_weights.tolist() == [0.625, 2.5]
    assert files_of(data, "test") < files_of(load_folder(root), "test")


def test_each_epoch_is_a_new_shuffle_and_can_be_entered_anywhere(root):
    batches = load_folder(root, batch_size=4, augment=Augmentation(shift=2, rotate=5)).train_dataloader()
    first, second = ([images for images, _ in batches] for _ in range(2))
    assert not torch.equal(first[0], second[0])
    batches.load_state_dict({"served": len(batches) + 2})
    assert torch.equal(torch.cat([images for images, _ in batches]), torch.cat(second[2:]))


def test_shifts_and_flips_move_whole_pixels():
    images = torch.zeros(200, 1, 16, 16)
    images[..., 8, 4] = 1
    moved = augment(images, Augmentation(shift=1, flip=True), torch.Generator().manual_seed(0))
    assert moved.flatten(1).amax(1).min() > 0.999
    assert {divmod(int(i), 16) for i in moved.flatten(1).argmax(1)} == {
        (r, c) for r in (7, 8, 9) for c in (3, 4, 5, 10, 11, 12)
    }
