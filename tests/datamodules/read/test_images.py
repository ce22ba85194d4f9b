"""The same picture gives the same tensor, however it is stored."""

import contextlib
import io
import struct
import tracemalloc
import zipfile
import zlib

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image, ImageDraw
from pydicom import uid
from pydicom.encaps import encapsulate

from datamodules import DataOptions, ImageDataModule, UnreadableImage, read_image
from datamodules.discover.contents import may_be_needed
from datamodules.earlier.readers import reader_for
from datamodules.read.archives import unpacked
from datamodules.read.image import ImageReader, decode

_ROWS, _COLUMNS = np.mgrid[:60, :84]
GREY = np.rint(255 * (0.5 + 0.5 * np.sin(_ROWS / 9) * np.cos(_COLUMNS / 17)) * (_COLUMNS + 40) / 124).astype(np.uint8)
COLOUR = np.stack([GREY, GREY[::-1], 255 - GREY], axis=-1)
PATIENT = "Zebulon^Quixote"


def deep(bits, pixels=GREY):
    return np.rint(pixels / 255 * (2**bits - 1)).astype(np.uint16)


def pillow(pixels, kind, mode=None, **options):
    def write(path):
        picture = Image.fromarray(pixels)
        (picture.convert(mode) if mode else picture).save(path, kind, **options)

    return write


def turned(pixels, kind, **options):
    exif = Image.Exif()
    exif[274] = 6
    return pillow(np.rot90(pixels).copy(), kind, exif=exif, **options)


def tiff(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png(pixels, extra=b""):
    content = bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))
    return lambda path: path.write_bytes(content[:33] + extra + content[33:])


def dicom(pixels, bits=None, photometric="MONOCHROME2", syntax=None, encode=None, bare=False, **attributes):
    def write(path):
        data = pydicom.Dataset()
        data.SOPClassUID, data.PatientName = uid.SecondaryCaptureImageStorage, PATIENT
        data.set_pixel_data(pixels, photometric, bits or 8 * pixels.itemsize)
        data.update(attributes)
        if encode:
            data.PixelData, data.file_meta.TransferSyntaxUID = encapsulate([bytes(encode(pixels))]), syntax
            data["PixelData"].VR = "OB"
        elif syntax:
            data.compress(syntax)
        if bare:
            del data.file_meta
        data.save_as(path, **({"implicit_vr": True} if bare else {"enforce_file_format": True}))

    return write


def lossless_jpeg(pixels):
    return imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=12)


HOUNSFIELD = {"RescaleSlope": 0.5, "RescaleIntercept": -1000, "WindowCenter": [28, 900], "WindowWidth": [256, 50]}
GREY_FORMS = {
    "a.PNG": pillow(GREY, "PNG"),
    "rgb.png": pillow(GREY, "PNG", "RGB"),
    "alpha.png": pillow(GREY, "PNG", "LA"),
    "palette.png": pillow(GREY, "PNG", "P"),
    "a.bmp": pillow(GREY, "BMP"),
    "a.JpEg": pillow(GREY, "JPEG", quality=100),
    "a.webp": pillow(GREY, "WEBP", lossless=True),
    "really a png.jpg": pillow(GREY, "PNG"),
    "turned.jpg": turned(GREY, "JPEG", quality=100),
    "turned.tif": turned(GREY, "TIFF"),
    "turned16.png": turned(deep(16), "PNG"),
    "turned16.tif": turned(deep(16), "TIFF"),
    **{f"{bits}.png": png(deep(bits)) for bits in (8, 10, 12, 14, 16)},
    "11 by sBIT.png": png(deep(11), chunk(b"sBIT", b"\x0b")),
    "scaled sBIT.png": png(deep(16), chunk(b"sBIT", b"\x0c")),
    "12 rgb.png": png(deep(12, np.dstack([GREY] * 3))),
    "12 alpha.png": png(np.dstack([deep(12), np.full(GREY.shape, 65535, np.uint16)])),
    "12.tif": tiff(deep(12), compression="lzw"),
    "big endian.tiff": tiff(deep(16), byteorder=">"),
    "11 by tag.tif": tiff(deep(11), extratags=[(281, "H", 1, 2047)]),
    "white is zero.tif": tiff(65535 - deep(16), photometric="miniswhite"),
    "int32.tif": tiff(deep(16).astype(np.int32)),
    "float.tif": tiff(GREY.astype(np.float32) / 255),
    "float255.tif": tiff(GREY.astype(np.float32)),
    "8.dcm": dicom(GREY),
    "IM0001": dicom(deep(12), 12),
    "1.2.840.12": dicom(deep(12), 16),
    "no preamble": dicom(deep(12), 12, bare=True),
    "signed.dcm": dicom(deep(12).astype(np.int16)),
    "inverted.dcm": dicom(4095 - deep(12), 12, "MONOCHROME1"),
    "window.dcm": dicom(2 * (GREY.astype(np.uint16) + 900), 12, **HOUNSFIELD),
    "inverted window.dcm": dicom(2 * (1155 - GREY.astype(np.uint16)), 12, "MONOCHROME1", **HOUNSFIELD),
    "rle.dcm": dicom(deep(12), 12, syntax=uid.RLELossless),
    "jpeg.dcm": dicom(GREY, syntax=uid.JPEGBaseline8Bit, encode=lambda x: imagecodecs.jpeg8_encode(x, 100)),
    "lossless.dcm": dicom(deep(12), 12, syntax=uid.JPEGLosslessSV1, encode=lossless_jpeg),
    "ls.dcm": dicom(deep(16), syntax=uid.JPEGLSLossless, encode=imagecodecs.jpegls_encode),
    "2000.dcm": dicom(
        deep(16), syntax=uid.JPEG2000Lossless, encode=lambda x: imagecodecs.jpeg2k_encode(x, codecformat="j2k")
    ),
}
COLOUR_FORMS = {
    "a.png": pillow(COLOUR, "PNG"),
    "alpha.webp": pillow(COLOUR, "WEBP", "RGBA", lossless=True),
    "cmyk.tif": pillow(COLOUR, "TIFF", "CMYK"),
    "cmyk.jpg": pillow(COLOUR, "JPEG", "CMYK", quality=100, subsampling=0),
    "12.png": png(deep(12, COLOUR)),
    "planes.tif": tiff(deep(12, COLOUR).transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
    "rgb.dcm": dicom(COLOUR, photometric="RGB"),
}


@pytest.mark.parametrize(
    ("pixels", "name", "write"),
    [(GREY, *form) for form in GREY_FORMS.items()] + [(COLOUR, *form) for form in COLOUR_FORMS.items()],
    ids=[*GREY_FORMS, *(f"colour {name}" for name in COLOUR_FORMS)],
)
def test_every_form_reads_alike(tmp_path, pixels, name, write):
    write(tmp_path / name)
    for channels, mode in (1, "L"), (3, "RGB"):
        expected = Image.fromarray(pixels).resize((32, 32), Image.Resampling.BILINEAR).convert(mode)
        actual = read_image(tmp_path / name, 32, channels, resize="stretch").permute(1, 2, 0).numpy().astype(int)
        assert np.abs(actual - np.atleast_3d(expected)).max() <= 1


def test_resizing_is_antialiased(tmp_path):
    pillow((255 * (np.indices((640, 640)).sum(0) % 2)).astype(np.uint8), "PNG")(tmp_path / "checks.png")
    assert (read_image(tmp_path / "checks.png").int() - 128).abs().max() <= 1


def test_the_depth_can_be_overridden_but_never_clips(tmp_path):
    png(np.full((8, 8), 1000, np.uint16))(tmp_path / "dark.png")
    assert [int(read_image(tmp_path / "dark.png", bit_depth=bits).max()) for bits in (None, 12)] == [249, 62]
    with pytest.raises(UnreadableImage, match="bit_depth"):
        read_image(tmp_path / "dark.png", bit_depth=8)


def test_a_black_drawing_on_transparency_survives(tmp_path):
    pillow(np.dstack([0 * GREY, 255 - GREY]), "PNG")(tmp_path / "ink.png")
    pillow(GREY, "PNG")(tmp_path / "paper.png")
    assert (read_image(tmp_path / "ink.png").int() - read_image(tmp_path / "paper.png")).abs().max() <= 1


def huge_png(path):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 20_000, 20_000, 8, 0, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"")))


@pytest.mark.parametrize(
    ("write", "said"),
    [
        (lambda path: path.write_text("%!PS-Adobe-3.0 EPSF-3.0"), "not a PNG"),
        (lambda path: path.touch(), "not a PNG"),
        (lambda path: path.symlink_to("nowhere"), "broken link"),
        (huge_png, "limit"),
        (dicom(GREY, Rows=60_000, Columns=60_000), "limit"),
        (dicom(np.stack([GREY, GREY])), "2 frames"),
        (tiff(np.stack([GREY] * 5), photometric="minisblack"), "5 frames"),
        (tiff(np.full((4, 4), np.nan, np.float32)), "NaN"),
        (dicom(GREY, PhotometricInterpretation="ZEBULON"), "damaged"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, write, said):
    write(tmp_path / "image.png")
    with pytest.raises(UnreadableImage, match=said) as error:
        read_image(tmp_path / "image.png")
    assert "zebulon" not in str(error.value).lower()


@pytest.mark.parametrize("name", ["a.PNG", "12 rgb.png", "11 by sBIT.png", "12.tif", "window.dcm", "lossless.dcm"])
def test_damaged_files_are_read_or_refused_and_leak_nothing(tmp_path, name, caplog):
    path, rng, refused = tmp_path / "image", np.random.default_rng(0), 0
    GREY_FORMS[name](path)
    whole = path.read_bytes()
    for attempt in range(60):
        content = bytearray(whole[: rng.integers(len(whole))] if attempt % 3 == 0 else whole)
        for position in rng.integers(min(len(content), 700) or 1, size=3 * bool(content)):
            content[position] = rng.integers(256)
        path.write_bytes(content)
        with contextlib.redirect_stderr(io.StringIO()) as noise:
            try:
                assert read_image(path).shape == (1, 32, 32)
            except UnreadableImage as error:
                refused += 1
                noise.write(str(error))
        assert "Zebulon" not in noise.getvalue() + caplog.text
    assert refused >= 15


def write_deep_set(root, depths, change=lambda index, pixels: None):
    """What the set should look like."""
    expected = [np.roll(GREY, 3 * index, 1)[:, :60] for index in range(len(depths))]
    for index, bits in enumerate(depths):
        pixels = deep(bits, expected[index])
        pixels[-1, -1] = 2**bits - 1
        change(index, pixels)
        (root / "ab"[2 * index // len(depths)]).mkdir(exist_ok=True)
        png(pixels)(root / "ab"[2 * index // len(depths)] / f"{index}.png")
    return np.array(expected)


def read_set(root, **options):
    return ImageDataModule(DataOptions(name="folder", root=root, image_size=60, near_copies=False, **options))


def hot_pixel(index, pixels):
    pixels[3, 3] = 65535 if index == 2 else pixels[3, 3]


def marker(index, pixels):
    pixels[:8, :12] = 65535


def smooth_text(index, pixels):
    ink = Image.new("L", (60, 60))
    ImageDraw.Draw(ink).text((2, -2), "R 12", 255)
    np.maximum(pixels, deep(16, np.asarray(ink)), out=pixels)


@pytest.mark.parametrize("change", [hot_pixel, marker, smooth_text])
@pytest.mark.parametrize("bits", [10, 12])
def test_stray_pixels_are_clipped_and_leave_the_depth_alone(tmp_path, change, bits):
    expected = write_deep_set(tmp_path, [bits] * 6, change)
    source = read_set(tmp_path).read()
    assert source.reader.guessed_depth == bits
    assert np.array_equal(source.pictures.images[:, 0, 12:-1], expected[:, 12:-1])
    assert source.pictures.images[2, 0, :10].max() == 255
    assert np.array_equal(read_image(source.paths[2], 60, guessed_depth=bits), source.pictures.images[2])


@pytest.mark.parametrize("black_and_white", [(0, 1), (-1000, 1000)])
def test_a_hot_pixel_darkens_no_float_image(tmp_path, black_and_white):
    pixels = np.interp(GREY, (0, GREY.max()), black_and_white).astype(np.float32)
    tiff(pixels)(tmp_path / "clean.tif")
    pixels[5, 5] = 65535
    tiff(pixels)(tmp_path / "hot.tif")
    assert np.argwhere(np.not_equal(decode(tmp_path / "hot.tif"), decode(tmp_path / "clean.tif"))).tolist() == [[5, 5]]


def test_a_small_bright_lesion_is_not_clipped(tmp_path):
    lesion = 4000 * np.exp(-((_ROWS - 30) ** 2 + (_COLUMNS - 40) ** 2) / 18)
    png((deep(8) // 3 + lesion).astype(np.uint16))(tmp_path / "lesion.png")
    assert ImageReader().scan(tmp_path / "lesion.png").bits == 12


def test_a_stored_model_still_counts_stray_pixels(tmp_path):
    write_deep_set(tmp_path, [10] * 6, hot_pixel)
    assert read_set(tmp_path, read_as=2).read().reader.guessed_depth == 16
    assert np.sort(reader_for(DataOptions(read_as=2, guessed_depth=10)).decode(tmp_path / "a/2.png"), None)[-2] == 4


def test_a_few_deeper_files_are_read_at_their_own_depth(tmp_path):
    expected = write_deep_set(tmp_path, [16] + [10] * 23)
    source = read_set(tmp_path).read()
    assert source.reader.guessed_depth == 10
    assert np.array_equal(source.pictures.images[:, 0, :-1], expected[:, :-1])


@pytest.mark.parametrize("depths", [[12] * 8 + [16] * 2, [12] * 2 + [16] * 8])
def test_mixed_depths_are_refused_with_cures_that_work(tmp_path, depths):
    expected = write_deep_set(tmp_path, depths)
    with pytest.raises(ValueError, match=r"nearly black.*data.guessed_depth=12.*data.bit_depth=16"):
        assert read_set(tmp_path).read()
    assert np.array_equal(read_set(tmp_path, guessed_depth=12).read().pictures.images[:, 0, :-1], expected[:, :-1])
    assert read_set(tmp_path, bit_depth=16).read().pictures.images[0].max() == 16


def test_slices_that_fade_share_the_depth_of_the_brightest(tmp_path, monkeypatch):
    monkeypatch.setattr("datamodules.read.decoded._BLOCK", 10)  # the early guess is wrong
    write_deep_set(tmp_path, [8] * 8 + [10] * 18 + [12] * 4)
    source = read_set(tmp_path).read()
    assert source.pictures.images[[0, 10, -1], 0, -1, -1].tolist() == [16, 64, 255]


@pytest.mark.parametrize("name", ["palette.png", "alpha.png", "12 alpha.png", "window.dcm", "late colour"])
def test_strips_give_the_same_pixels_as_the_whole(tmp_path, name, monkeypatch):
    late_colour = np.dstack([np.where(_ROWS[..., None] < 40, GREY[..., None], COLOUR), GREY * (_ROWS > 20)])
    GREY_FORMS.get(name, pillow(late_colour, "PNG"))(tmp_path / "image")
    whole = decode(tmp_path / "image")
    for module in "scan", "depth":
        monkeypatch.setattr(f"datamodules.read.{module}.STRIP_PIXELS", 7 * 84)
    assert np.array_equal(decode(tmp_path / "image"), whole)


def test_a_deep_image_needs_little_more_memory_than_its_values(tmp_path, monkeypatch):
    monkeypatch.setattr("datamodules.read.depth.STRIP_PIXELS", 10_000)
    pixels = np.tile(deep(12), (16, 12))
    png(pixels)(tmp_path / "deep.png")
    tracemalloc.start()
    try:
        decode(tmp_path / "deep.png")
        assert tracemalloc.get_traced_memory()[1] < 2.5 * pixels.nbytes
    finally:
        tracemalloc.stop()


def test_only_a_zips_images_and_tables_are_unpacked(tmp_path):
    dicom(GREY)(tmp_path / "scan")
    with zipfile.ZipFile(tmp_path / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "scan", "IM0001")
        for name in "a.png", "labels.csv", "labels.dat", "README.txt", "model.pt":
            archive.writestr(name, "some words")
        for name in "filler", "filler.txt":
            archive.writestr(name, bytes(10**6))
    for csv, extra in (None, []), ("labels.dat", ["labels.dat"]):
        folder = unpacked(tmp_path / "set.zip", DataOptions(csv=csv), may_be_needed)
        assert sorted(file.name for file in folder.glob("[!.]*")) == ["IM0001", "a.png", "labels.csv", *extra]
