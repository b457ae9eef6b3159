"""The rows of the MindRecord suite, and the jobs that are the same code for MindSpore's classes and for ours."""

from __future__ import annotations

import glob
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..job import Job

LABEL = {"label": {"type": "int64"}}
SCHEMAS = {
    "tokens": {"ids": {"type": "int64", "shape": [-1]}, **LABEL},
    "blobs": {"image": {"type": "bytes"}, **LABEL},
    "clicks": {f"f{k}": {"type": "float32" if k < 13 else "int64"} for k in range(39)} | LABEL,
    "speech": {"frames": {"type": "float32", "shape": [-1, 80]}, "text": {"type": "string"}, **LABEL},
}
RECORDS = {"tokens": 100_000, "blobs": 3000, "clicks": 30_000, "speech": 2000}
BATCH = {"tokens": 256, "blobs": 64, "clicks": 4096, "speech": 32}
SHARDS, LONGEST = 4, 512


def rows(name: str, count: int | None = None) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    for label in range(count or RECORDS[name]):
        if name == "tokens":
            row = {"ids": rng.integers(0, 32_000, int(np.clip(rng.lognormal(4.6, 0.7), 4, LONGEST)))}
        elif name == "blobs":
            row = {"image": rng.bytes(110_000)}
        elif name == "clicks":
            row = {
                f"f{k}": value
                for k, value in enumerate(rng.random(13).tolist() + rng.integers(0, 1 << 32, 26).tolist())
            }
        else:
            row = {"frames": rng.random((rng.integers(50, 550), 80), np.float32), "text": f"utterance {label}"}
        yield {**row, "label": label}


def write_set(writer_class: Any, name: str, path: str, data: Any, at_once: int) -> None:
    writer, remaining = writer_class(path, SHARDS, overwrite=True), iter(data)
    writer.add_schema(SCHEMAS[name], name)
    while call := list(itertools.islice(remaining, at_once)):
        writer.write_raw_data(call)
    writer.commit()


def tally(item: Any) -> tuple[int, float]:
    """Of a row or a batch."""
    labels = np.asarray(item["label"])
    return labels.size, float(labels.sum() + np.asarray(item.get("ids", 0)).sum())


def reading(reader_class: Any, path: str) -> Job:
    def run() -> Iterator[Any]:
        reader = reader_class(path)
        yield from reader.get_next()
        reader.close()

    return Job(run, tally)


def writing(writer_class: Any, reader_class: Any, name: str, path: str, at_once: int, count: int | None) -> Job:
    data = list(rows(name, count))

    def check(_: None) -> tuple[int, float]:
        return tuple(np.sum([tally(row) for row in reader_class(f"{path}0").get_next()], axis=0))

    def tidy() -> None:
        for made in glob.glob(f"{glob.escape(path)}*"):
            os.unlink(made)

    return Job(lambda: [write_set(writer_class, name, path, data, at_once)], check, tidy)
