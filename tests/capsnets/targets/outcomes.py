"""Pictures whose outcome is known: a bright bar of some length."""

import numpy as np
import pandas as pd
from PIL import Image

TITLE = "length (mm)"


def bar(rng, length, side=32):
    pixels = rng.integers(10, 70, (side, side), dtype=np.uint8)
    top = rng.integers(4, side - 12)
    pixels[top : top + 8, 2 : 2 + int(length)] = rng.integers(190, 256, (8, int(length)))
    return pixels


def write_bars(root, count, seed=0, views=1):
    """Returns the table, which has not been saved. The length in mm is that in pixels times a pixel's size."""
    rng, rows = np.random.default_rng(seed), []
    root.mkdir(parents=True, exist_ok=True)
    for patient in range(count):
        pixels, size = rng.integers(6, 29), round(float(np.exp(rng.uniform(-1, 1))), 4)
        for view in range(views):
            Image.fromarray(bar(rng, pixels)).save(root / (name := f"s{seed}x{rng.integers(10**9)}.png"))
            row = {"file": name, "patient": f"P{seed}-{patient}", "pixels": pixels, "pixel size": size}
            rows.append(row | {TITLE: round(pixels * size, 2), "site": "AB"[patient % 2], "view": view})
    return pd.DataFrame(rows)


def saved(root, table, *titles, **formatting):
    table[["file", *titles]].to_csv(root / "labels.csv", index=False, **formatting)
    return root
