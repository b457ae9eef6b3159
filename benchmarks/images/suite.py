"""The cases of the image suite."""

from __future__ import annotations

from pathlib import Path

import numpy as np

import torchrec_io as rio
from torchrec_io.formats.tfrecord.source import TFRecordSource

from ..harness import compare, generated, measure
from . import ours, workloads

HERE = "benchmarks.images"


def crops() -> None:
    """Random resized crops with flips, from JPEGs and from a cache of pixels. The peers read the JPEGs."""
    folder = generated("photographs", workloads.write)

    def write_indexes(indexes: Path) -> None:
        for path in workloads.files_in(folder):
            index = TFRecordSource.open(path, raw=True).index
            np.savetxt(indexes / Path(path).name, np.column_stack(index.ranges(np.arange(len(index)))[1:]), "%d")

    indexes = generated("photographs-indexes", write_indexes)
    pixels = generated("photographs-pixels", lambda home: len(ours.cached(str(folder), str(home / "cache")))) / "cache"
    found = {
        "JPEGs": measure(None, f"{HERE}.ours:read", folder=folder),
        "JPEGs, 2 workers": measure(None, f"{HERE}.ours:read", folder=folder, interface="Loader", workers=2),
        "cached pixels": measure(None, f"{HERE}.ours:read", folder=folder, pixels=pixels),
    }
    peers = {
        "tf.data": measure("tensorflow", f"{HERE}.with_tensorflow:read", folder=folder),
        "DALI": measure("dali", f"{HERE}.with_dali:read", folder=folder, indexes=indexes),
    }
    compare("photographs, random resized crop and flip", found, peers)


def evaluation() -> None:
    ds = rio.TFRecordDataset(generated("photographs", workloads.write)).slice(0, workloads.DISTINCT)
    found, size = ours.differences(ds), np.mean([len(record["image"]) for record in ds])
    print(f"\nevaluation crops of {len(found)} photographs of {size / 1000:.0f} KB on average")
    print(f"  levels from Pillow's: {found.mean():.2f} on average, and {found.max():.2f} for the worst image")


CASES = {"crops": crops, "evaluation": evaluation}
