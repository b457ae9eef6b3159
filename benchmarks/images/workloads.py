"""The photographs: random parts of scikit-learn's two samples and of Matplotlib's one, as JPEGs like ImageNet's.

Each is 500 x 375, a quarter of them upright, and shows 50% to 100% of the largest such part of its sample, mirrored
half of the time. Its quality is the lowest that reaches a size drawn from 60 to 100 KB, with colours at half
resolution for half of them. The mean is about 85 KB.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

RECORDS, DISTINCT, SHARDS, BATCH = 4096, 512, 4, 64
SIZE, SHORTER_SIDE, SCALE, RATIO = 224, 256, (0.08, 1.0), (3 / 4, 4 / 3)


def photographs(count: int) -> Iterator[bytes]:
    from matplotlib.cbook import get_sample_data
    from PIL import Image, ImageOps
    from sklearn.datasets import load_sample_images

    samples = [*map(Image.fromarray, load_sample_images().images), Image.open(get_sample_data("grace_hopper.jpg"))]
    rng = np.random.default_rng(0)
    for number in range(count):
        sample, size = samples[number % len(samples)], np.array((375, 500) if number % 4 == 3 else (500, 375))
        part = size * min(sample.size / size) * rng.uniform(0.5, 1) ** 0.5
        corner = rng.uniform(0, sample.size - part)
        image = sample.resize(tuple(size), Image.Resampling.LANCZOS, (*corner, *(corner + part)))
        image = ImageOps.mirror(image) if rng.random() < 0.5 else image
        wanted, subsampling = rng.uniform(60_000, 100_000), 2 * int(rng.integers(2))
        for quality in range(80, 101):
            image.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=subsampling)
            if file.tell() >= wanted:
                break
        yield file.getvalue()


def write(folder: Path) -> None:
    from torchrec_io import TFRecordWriter

    files = list(photographs(DISTINCT))
    with TFRecordWriter(folder / "photographs", shards=SHARDS, expected_records=RECORDS) as writer:
        for number in range(RECORDS):
            writer.write({"image": files[number % DISTINCT], "label": number % 1000})


def files_in(folder: str | Path) -> list[str]:
    return sorted(map(str, Path(folder).iterdir()))


def tally(batch: Any) -> tuple[int, float]:
    """Each contender draws its own crops, so only the labels can agree."""
    assert tuple(batch["image"].shape) == (BATCH, SIZE, SIZE, 3) and "uint8" in str(batch["image"].dtype)
    return len(batch["label"]), float(batch["label"].sum())
