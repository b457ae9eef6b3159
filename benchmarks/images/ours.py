"""Our contenders. All are shuffled, check both CRCs, and antialias."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image

import torchrec_io as rio
from torchrec_io.transforms import CenterCrop, RandomResizedCrop, Resize

from .. import interfaces
from ..job import Job
from .workloads import BATCH, RATIO, SCALE, SHORTER_SIDE, SIZE, tally


def cached(folder: str, pixels: str) -> rio.Dataset:
    return rio.TFRecordDataset(folder).map(Resize("image", SHORTER_SIDE)).cache(pixels)


def read(folder: str, pixels: str | None = None, interface: str = "batches", workers: int = 0) -> Job:
    ds = cached(folder, pixels) if pixels else rio.TFRecordDataset(folder)
    crops = ds.map(RandomResizedCrop("image", SIZE, SCALE, RATIO, flip=True))
    loader = interfaces.loader(crops, BATCH, interface, workers)
    return Job(lambda: loader, tally)


def differences(ds: rio.Dataset) -> np.ndarray:
    """For each image, the mean distance in levels of its evaluation crop from Pillow's."""
    found = []
    for stored, record in zip(ds, ds.map(CenterCrop("image", SIZE, resize=SHORTER_SIDE)), strict=True):
        image = Image.open(io.BytesIO(stored["image"])).convert("RGB")
        width, height = (int(SHORTER_SIDE * side / min(image.size)) for side in image.size)
        left, top = round((width - SIZE) / 2), round((height - SIZE) / 2)
        wanted = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + SIZE, top + SIZE))
        found.append(np.abs(np.asarray(wanted, int) - record["image"]).mean())
    return np.array(found)
