"""CIFAR-10 (Krizhevsky, 2009), in the binary or the Python layout, unpacked or not."""

import io
import pickle
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from datamodules.columns import TEST, TRAIN
from datamodules.options import DataOptions
from datamodules.sets import register_set
from datamodules.sets.download import download, fetch_urls
from datamodules.source import Part, Source, source_from_arrays

_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_BATCHES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
_MOST_BATCH_BYTES = 2**27


class _ArraysOnly(pickle.Unpickler):
    """The Python layout is pickled, and a pickle may name any function to call."""

    def find_class(self, module: str, name: str) -> Any:
        array = module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        known_module = module.replace("._core", ".core") in ("numpy", "numpy.core.multiarray", "numpy.core.numeric")
        if (array and known_module) or (module, name) == ("_codecs", "encode"):
            return super().find_class(module.replace(".core", "._core"), name)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _parse(name: str, content: bytes) -> Part:
    if name.endswith(".bin"):
        records = np.frombuffer(content, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        planes, labels = records[:, 1:], records[:, 0]
    else:
        batch = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
        planes, labels = np.asarray(batch["data"], np.uint8), np.asarray(batch["labels"], int)
    images = planes.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
    return TEST if name.startswith("test") else TRAIN, images, labels


def _contents(file: Path) -> dict[str, bytes]:
    if not file.name.endswith(".tar.gz"):
        return {file.name: file.read_bytes()}
    found = {}
    with tarfile.open(file) as archive:  # read in place: nothing is unpacked to disk
        for member in archive:
            name = PurePosixPath(member.name)
            if member.size > _MOST_BATCH_BYTES:
                raise ValueError("a member is far too large")
            if name.stem in _BATCHES and member.isfile() and (stream := archive.extractfile(member)):
                found[name.name] = stream.read()
    if len(found) != len(_BATCHES):
        raise ValueError("batches are missing")
    return dict(sorted(found.items()))


def _parts(files: list[Path]) -> list[Part]:
    parts: list[Part] = []
    for file in files:
        try:
            parts += [_parse(name, content) for name, content in _contents(file).items()]
            if len({len(labels) for _, _, labels in parts}) > 1 or not len(parts[-1][2]):
                raise ValueError("the batches differ in length")
        except Exception as error:  # unpickling fails in many ways
            raise ValueError(f"{file} is damaged or cut short ({error}). Delete the set, or copy it again.") from None
    return parts


@register_set("cifar10", epochs=10, thumbnails=True)
def cifar10(options: DataOptions) -> Source:
    root = options.folder

    def layouts() -> Iterator[list[Path]]:
        yield [root / "cifar-10-batches-bin" / f"{name}.bin" for name in _BATCHES]
        yield [root / "cifar-10-batches-py" / name for name in _BATCHES]
        yield [root / "cifar-10-binary.tar.gz"]
        yield [root / "cifar-10-python.tar.gz"]

    def locate() -> list[Path]:
        return next((files for files in layouts() if all(file.is_file() for file in files)), [])

    def fetch(staging: Path) -> None:
        from torchvision.datasets import CIFAR10

        mirror, _, name = CIFAR10.url.rpartition("/")
        fetch_urls([f"{mirror}/"], [(name, CIFAR10.tgz_md5)], options.download_timeout, staging)
        (staging / name).rename(staging / "cifar-10-python.tar.gz")

    download(options, root, fetch, locate, "cifar-10-python.tar.gz or cifar-10-binary.tar.gz")
    files = locate()
    source = source_from_arrays(options, files, lambda: _parts(files), _CLASSES, trust_files=True)
    return replace(source, val_fraction=0.1, public=True)
