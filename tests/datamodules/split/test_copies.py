"""Near copies stay on one side of a split, and are reported where they cannot."""

import io
import zlib
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

from benchmarks.near_copies import altered, augmented
from datamodules import DataOptions, ImageDataModule, Source
from datamodules.split import copies
from datamodules.split.copies import copies_of, find_copies
from datamodules.tables import row_table
from tests.helpers import load_folder


def scan(seed):
    """Like X-rays, these share their coarse shape and differ in detail."""
    rows, columns = np.mgrid[-1:1:96j, -1:1:96j]
    body = 180 - 110 * np.exp(-(((np.abs(columns) - 0.4) / 0.25) ** 2) - (rows / 0.6) ** 2)
    detail = gaussian_filter(np.random.default_rng(seed).normal(size=body.shape), 3)
    return Image.fromarray((body + 120 * detail).clip(0, 255).astype(np.uint8))


def save(picture, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


def source_of(pictures):
    images = np.array([np.asarray(picture.resize((64, 64))) for picture in pictures])[:, None]
    digests = np.array([zlib.crc32(image.tobytes()) for image in images], np.uint64)
    return Source(images=images, digests=digests, labels=np.zeros(len(images), int), classes=["a"]).as_manifest(
        DataOptions()
    )


def families_of(pictures):
    return find_copies(source_of(pictures), near=True)


def together(numbers):
    return np.equal.outer(numbers, numbers)


def load_by_pictures(root, **options):
    return load_folder(root, find_groups=False, **options)


def scan_numbers(table):
    return table["path"].str.extract(r"(\d+)-\w+\.png$")[0]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("twins"), np.random.default_rng(0)
    for number in range(60):
        save(scan(number), root / "ab"[number % 2] / f"{number}-first.png")
        save(altered(scan(number), rng), root / "ab"[number % 2] / f"{number}-second.png")
    return root


def test_near_copies_stay_together_and_distinct_scans_stay_apart(twins):
    table = row_table(load_by_pictures(twins).split())
    by_scan = table.groupby(scan_numbers(table))
    assert by_scan["split"].nunique().max() == 1
    assert by_scan["copies"].nunique().max() == 1
    assert table["copies"].nunique() == 60
    assert (table["split"] == "test").sum() == 24


def test_they_can_be_let_cross(twins):
    table = row_table(load_by_pictures(twins, near_copies=False).split())
    assert (table.groupby(scan_numbers(table))["split"].nunique() > 1).sum() > 20


def test_a_given_split_loses_its_test_copies_and_unlike_labels_are_reported(tmp_path, caplog):
    rng = np.random.default_rng(0)
    for number in range(12):
        save(scan(number), tmp_path / ("train" if number < 8 else "test") / "ab"[number % 2] / f"{number}.png")
    save(augmented(scan(0), rng), tmp_path / "test/a/leak.png")
    save(altered(scan(2), rng), tmp_path / "train/b/twin.png")
    data = load_folder(tmp_path)
    assert data.subset("test").size == 4
    assert row_table(data.split()).query("split == 'excluded'")["path"].str.endswith("leak.png").tolist() == [True]
    assert "In 1 case, near copies have different labels." in data.split().remarks.warnings
    assert "twin.png" in caplog.text
    assert "twin.png" not in str(data.split().remarks.warnings)


@pytest.mark.parametrize(
    "change",
    [
        *(lambda picture, way=way: picture.transpose(way) for way in Image.Transpose),
        lambda picture: picture.rotate(12, Image.Resampling.BILINEAR, fillcolor=255),
        lambda picture: picture.rotate(-40, Image.Resampling.BILINEAR),
        lambda picture: picture.crop((14, 4, 92, 82)),
        lambda picture: picture.resize((200, 90)),
        lambda picture: picture.point(lambda value: 255 * (value / 255) ** 0.6),
    ],
    ids=[*(way.name for way in Image.Transpose), "turned", "turned far", "cropped", "stretched", "gamma"],
)
def test_each_kind_of_copy_is_tied(change):
    scans = [scan(number) for number in range(6)]
    assert np.array_equal(together(families_of([*scans, *map(change, scans)])), together(np.arange(12) % 6))


def test_augmented_families_stay_whole_and_apart_in_any_order():
    rng = np.random.default_rng(0)
    originals = np.repeat(np.arange(24), [50, 20, 10, 3, *[1] * 20])
    pictures = [augmented(scan(number), rng, crop=0.1) for number in originals]
    families = families_of(pictures)
    assert np.array_equal(together(families), together(originals))
    order = rng.permutation(len(pictures))
    assert np.array_equal(families_of([pictures[row] for row in order]), families[order])


def test_a_family_is_whole_when_each_member_has_closer_siblings():
    rng = np.random.default_rng(0)
    crops = [augmented(scan(0), rng) for _ in range(6)]
    assert len(set(families_of([crop.transpose(way) for crop in crops for way in Image.Transpose]))) == 1


def stroke(rng):
    picture = Image.new("L", (112, 112))
    ImageDraw.Draw(picture).line((rng.uniform(-14, 14, 6) + np.array([30, 25, 80, 25, 50, 90])).tolist(), 255, 10)
    return picture.reduce(4)


def test_simple_pictures_are_tied_only_to_unmoved_copies():
    rng = np.random.default_rng(0)
    sevens = [stroke(rng) for _ in range(60)]
    families = families_of([*sevens, *(seven.point(lambda value: 0.8 * value) for seven in sevens)])
    assert len(set(families[:60])) >= 57
    assert np.mean(families[:60] == families[60:]) > 0.9


def test_blank_and_single_pictures_are_no_trouble():
    assert len(set(families_of([Image.new("L", (9, 9), grey) for grey in (0, 90, 255)]))) == 3
    assert families_of([scan(0), scan(0)]).tolist() == [0, 0]


def test_look_alikes_do_not_chain_into_one_group():
    form = np.asarray(scan(0), float)
    filled = [Image.fromarray((0.75 * form + 0.25 * np.asarray(scan(1 + n))).astype(np.uint8)) for n in range(130)]
    source = source_of(filled)
    assert np.bincount(find_copies(source, near=True)).max() <= 100
    assert any("frames or slices" in warning for warning in source.remarks.warnings)


def test_a_set_is_searched_once_unless_the_result_is_damaged(twins, tmp_path):
    with mock.patch.object(copies, "find_keypoints", wraps=copies.find_keypoints) as search:
        first = load_by_pictures(twins, cache_dir=tmp_path).read().copies
        assert np.array_equal(
            load_by_pictures(twins, cache_dir=tmp_path, image_size=16, split_seed=1).read().copies, first
        )
        assert search.call_count == 1
        (stored,) = tmp_path.rglob("copies.npz")
        stored.write_bytes(stored.read_bytes()[:-30])
        assert np.array_equal(load_by_pictures(twins, cache_dir=tmp_path).read().copies, first)
        assert search.call_count == 2


def test_another_folder_is_searched_for_copies_of_training_images(twins, tmp_path):
    data = load_by_pictures(twins)
    table = row_table(data.split())
    trained, tested = (int(scan_numbers(table)[table["split"] == part].iloc[0]) for part in ("train", "test"))
    stream = io.BytesIO()
    scan(trained).resize((150, 150)).save(stream, "JPEG", quality=70)
    moved = augmented(scan(trained), np.random.default_rng(0))
    for name, picture in enumerate([scan(trained), Image.open(stream), moved, scan(tested), scan(99)]):
        save(picture, tmp_path / "a" / f"{name}.png")
    other = ImageDataModule(data.options.for_other_images(name="folder", root=tmp_path))
    assert row_table(other.read())["label"].tolist() == ["a"] * 5
    assert copies_of(other.read(), data.read(), data.subset("train").leads).tolist() == [True] * 3 + [False] * 2


def test_a_public_set_is_split_as_published():
    assert ImageDataModule(DataOptions(name="digits")).split().fingerprint == "8aec36af7e28d363"  # the first release's
