"""Building a workload with the real TFDS: `python -m benchmarks.arrayrecord.build NAME FOLDER`, beside TensorFlow."""

from __future__ import annotations

import io
import sys
from typing import Any

import numpy as np
from PIL import Image

from ..tfds.build import F, prepare, rng
from .workloads import LENGTH, RECORDS, SIDE


def tokens() -> dict[str, Any]:
    """Packed rows from a vocabulary of 32,000, as frequent as words are."""
    return {"ids": (32_000 ** rng.random(LENGTH)).astype(np.int32)}


def images() -> dict[str, Any]:
    """Smooth shapes with grain, as PNG files of about the size of those in TFDS's CIFAR-10."""
    coarse = Image.fromarray(rng.integers(0, 240, (SIDE // 8, SIDE // 8, 3), np.uint8)).resize((SIDE, SIDE))
    pixels = np.asarray(coarse).clip(0, 240) + rng.integers(0, 16, (SIDE, SIDE, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return {"image": file.getvalue()}


def build(name: str, folder: str) -> None:
    make, features = {
        "tokens": (tokens, {"ids": F.Tensor(shape=(LENGTH,), dtype=np.int32)}),
        "images": (images, {"image": F.Image(shape=(SIDE, SIDE, 3))}),
    }[name]
    records = ({**make(), "label": i % 10} for i in range(RECORDS[name]))
    prepare(folder, {**features, "label": F.ClassLabel(num_classes=10)}, records, "array_record")


if __name__ == "__main__":
    build(*sys.argv[1:])
