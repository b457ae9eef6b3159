"""The workloads: what each holds, and how to write it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Random = np.random.Generator


class Workload(NamedTuple):
    """`spec` gives each feature to read as (kind, shape); the kind "raw" is float32 in a bytes value."""

    records: int
    batch: int
    spec: dict[str, tuple[str, tuple[int | None, ...]]]
    columns: Callable[[Random, int], Any] | None
    files: int = 8
    compression: str | None = None

    @property
    def is_sequence(self) -> bool:
        return any(len(shape) == 2 for _, shape in self.spec.values())


def token_columns(rng: Random, n: int) -> dict[str, Any]:
    lengths = rng.lognormal(4.6, 0.72, n).astype(int).clip(4, 512)
    ids = np.split(rng.integers(0, 32000, lengths.sum()), lengths.cumsum()[:-1])
    return {"ids": ids, "label": rng.integers(0, 10, n)}


def _clicks(rng: Random, n: int) -> dict[str, Any]:
    dense = {f"dense_{i}": rng.random(n, np.float32) for i in range(13)}
    return {**dense, **{f"sparse_{i}": rng.integers(0, 10 ** (1 + i % 7), n) for i in range(27)}}


def _raw(rng: Random, n: int) -> dict[str, Any]:
    return {name: [row.tobytes() for row in rng.random((n, shape[0]), np.float32)] for name, (_, shape) in _RAW.items()}


def _speech(rng: Random, n: int) -> dict[str, Any]:
    return {"values": [list(rng.random((steps, 80), np.float32)) for steps in rng.integers(50, 551, n)]}


def _images(size: int) -> Callable[[Random, int], dict[str, Any]]:
    return lambda rng, n: {"image": [rng.bytes(size) for _ in range(n)], "label": rng.integers(0, 1000, n)}


def _wide(rng: Random, n: int) -> dict[str, Any]:
    return {f"feature_{i:03}": rng.integers(0, 1000, n) for i in range(500)}


def _reordered(rng: Random, n: int) -> list[dict[str, Any]]:
    columns = _clicks(rng, n)
    return [{name: columns[name][row] for name in rng.permutation(list(columns)).tolist()} for row in range(n)]


def _negative(rng: Random, n: int) -> dict[str, Any]:
    return {"ids": [ids - 32000 for ids in token_columns(rng, n)["ids"]], "label": rng.integers(-5, 5, n)}


def _strings(rng: Random, n: int) -> dict[str, Any]:
    return {"words": [[b"word%d" % word for word in rng.integers(0, 50000, size)] for size in rng.integers(5, 60, n)]}


_TOKENS = {"ids": ("int64", (None,)), "label": ("int64", ())}
_CLICKS = {**{f"dense_{i}": ("float32", ()) for i in range(13)}, **{f"sparse_{i}": ("int64", ()) for i in range(27)}}
_RAW = {"small": ("raw", (18,)), "medium": ("raw", (346,)), "large": ("raw", (2000,))}
_IMAGES = {"image": ("bytes", ()), "label": ("int64", ())}

MAIN = {
    "tokens": Workload(409_600, 256, _TOKENS, token_columns),
    "clicks": Workload(204_800, 4096, _CLICKS, _clicks),
    "raw": Workload(32_000, 256, _RAW, _raw),
    "speech": Workload(3_200, 32, {"values": ("float32", (None, 80))}, _speech),
    "images": Workload(3_200, 64, _IMAGES, _images(110_000)),
    "gzip": Workload(409_600, 256, _TOKENS, token_columns, compression="gzip"),
}
OTHER = {
    "small": Workload(2_000, 32, _TOKENS, token_columns, files=1),
    "wide": Workload(30_000, 1024, {f"feature_{i:03}": ("int64", ()) for i in range(0, 500, 100)}, _wide),
    "reordered": Workload(100_000, 4096, _CLICKS, _reordered),
    "tiny": Workload(1_000_000, 4096, {"x": ("int64", ())}, lambda rng, n: {"x": rng.integers(0, 1 << 40, n)}),
    "huge": Workload(16, 2, _IMAGES, _images(50_000_000)),
    "negative": Workload(100_000, 256, _TOKENS, _negative),
    "strings": Workload(200_000, 256, {"words": ("bytes", (None,))}, _strings),
    "many_files": Workload(200_000, 256, _TOKENS, token_columns, files=10_000),
}
SCALE = {
    "tokens_x10": MAIN["tokens"]._replace(records=4_096_000, files=80),
    "tokens_3gb": MAIN["tokens"]._replace(records=8_000_000, files=16),
    "raw_x10": MAIN["raw"]._replace(records=320_000, files=80),
    "speech_x10": MAIN["speech"]._replace(records=32_000, files=80),
    "images_x10": MAIN["images"]._replace(records=32_000, files=80),
    "images_x20": MAIN["images"]._replace(records=64_000, files=80),
}
_BERT = {name: ("int64", (128,)) for name in ("input_ids", "input_mask", "segment_ids")}
_WMT = {name: ("int64", (None,)) for name in ("inputs", "targets")}
_BOXES = {f"image/object/bbox/{edge}": ("float32", (None,)) for edge in ("xmin", "xmax", "ymin", "ymax")}
_DETECTION = {"image/encoded": ("bytes", ()), **_BOXES}
REAL = {
    "tokens_bert_pretraining": Workload(100_000, 256, _BERT, None),
    "tokens_wmt_t2t": Workload(400_000, 256, _WMT, None),
    "detection_raccoon": Workload(3_200, 64, _DETECTION, None),
    "tfds_c4_text": Workload(100_000, 256, {"text": ("bytes", ())}, None),
}
"""Public files from the folder that TORCHREC_IO_TEST_DATA names, repeated up to that many records."""
WORKLOADS = {**MAIN, **OTHER, **REAL, **SCALE}


def write(name: str, folder: Path) -> None:
    from torchrec_io import TFRecordDataset, TFRecordWriter

    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    with TFRecordWriter(folder / "data", workload.files, workload.compression) as writer:
        if workload.columns is None:
            case = Path(os.environ["TORCHREC_IO_TEST_DATA"], "tfrecord", name)
            real = TFRecordDataset(next(case.glob("*-of-00512"), case), raw=True)  # A lone shard has to be named.
            writer.write_batch(itertools.islice(itertools.cycle(r["record"] for r in real), workload.records))
            return
        step = min(workload.records, 100 * workload.batch if workload.batch <= 256 else 200_000)
        for start in range(0, workload.records, step):
            writer.write_batch(workload.columns(rng, min(step, workload.records - start)))


def to_write(name: str, records: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The same records as columns, and as rows whose scalars are Python's."""
    columns = WORKLOADS[name].columns(np.random.default_rng(0), records)
    lists = [column.tolist() if isinstance(column, np.ndarray) else column for column in columns.values()]
    return columns, [dict(zip(columns, row)) for row in zip(*lists)]


def files_in(folder: str | Path) -> list[str]:
    return sorted(map(str, Path(folder).glob("data*")))


def tally(name: str) -> Callable[[Any], tuple[int, float]]:
    """For a batch of any contender: its rows, and the sum of its numbers and of its strings' sizes and last bytes."""
    spec = WORKLOADS[name].spec

    def total(value: Any, is_text: bool) -> float:
        if not is_text:
            return float(np.asarray(value).sum(dtype=np.float64))
        if isinstance(value, bytes) or getattr(value, "dtype", None) == np.uint8:
            return len(value) and len(value) + int(value[-1])
        return sum(total(item, True) for item in value)

    return lambda batch: (
        len(batch[next(iter(spec))]),
        sum(total(batch[feature], kind == "bytes") for feature, (kind, _) in spec.items()),
    )
