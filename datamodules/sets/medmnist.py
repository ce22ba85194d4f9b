"""MedMNIST's sets of images and of volumes (Yang et al., 2023), at `<root>/<name>.npz`.

As in the publishers' file names, `breastmnist` has 28 pixels, and `breastmnist_64`, `_128` and `_224` are larger.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import yaml

from datamodules.options import DataOptions
from datamodules.sets import register_set
from datamodules.sets.download import download, fetch_urls
from datamodules.sets.npz import read_medmnist
from datamodules.source import Source

MIRRORS = ["https://zenodo.org/records/10519652/files/"]
PUBLISHED = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
_SMALLEST = 28


def _load(family: str, size: int, options: DataOptions) -> Source:
    path = options.folder / f"{options.name}.npz"
    classes = PUBLISHED[family]["classes"]

    def fetch(staging: Path) -> None:
        fetch_urls(MIRRORS, [(path.name, PUBLISHED[family]["md5"][size])], options.download_timeout, staging)

    if options.folder.is_file():
        raise ValueError(f"data.root must be the folder that holds {path.name}, not a file: {options.folder.parent}.")
    download(options, options.folder, fetch, path.is_file, f"{path.name} (from {MIRRORS[0]}{path.name})")
    source = read_medmnist(path, options)
    if source.classes != [str(label) for label in range(len(classes))]:
        raise ValueError(
            f"{path} does not have the {len(classes)} classes of {family}. "
            "Delete it, and it is downloaded again, or read it with data=folder."
        )
    return replace(source, classes=list(classes), public=True)


for _family, _facts in PUBLISHED.items():
    for _size in _facts["md5"]:
        _name = _family if _size == _SMALLEST else f"{_family}_{_size}"
        _defaults = {"small_volumes": True} if _family.endswith("3d") else {"thumbnails": _size == _SMALLEST}
        register_set(_name, **_defaults)(partial(_load, _family, _size))
