"""The 1,797 8x8 digits that come with scikit-learn (Alpaydin and Kaynak, 1998)."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from datamodules.columns import TRAIN
from datamodules.options import Augmentation, DataOptions
from datamodules.sets import register_set
from datamodules.source import Part, Source, source_from_arrays


@register_set("digits", epochs=16, augment=Augmentation(shift=1, rotate=8, scale=0.08), thumbnails=True)
def digits(options: DataOptions) -> Source:
    def parts() -> Iterator[Part]:
        from sklearn.datasets import load_digits

        bundle = load_digits()
        yield TRAIN, np.rint(bundle.images * 255 / 16).astype(np.uint8), bundle.target

    source = source_from_arrays(replace(options, root="/"), [], parts, "0123456789", trust_files=True)
    return replace(source, public=True)
