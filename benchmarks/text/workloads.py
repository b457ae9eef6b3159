"""The workloads: what each holds, and how to write it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

BATCH = 1024
_BLOCK = 51_200

Random = np.random.Generator


class Workload(NamedTuple):
    """`columns` gives the dtype of each column of a CSV file. The same block of lines is written `copies` times."""

    lines: Callable[[Random, int], list[str]]
    records: int
    columns: dict[str, str] | None = None
    files: int = 8
    copies: int = 1


def _sentences(letters: str, words: int) -> Callable[[Random, int], list[str]]:
    def lines(rng: Random, n: int) -> list[str]:
        known = np.array(["".join(rng.choice(list(letters), size)) for size in rng.integers(2, 9, 5000)], object)
        return [" ".join(row) for row in known[rng.integers(0, len(known), (n, words))].tolist()]

    return lines


def _floats(spelling: str) -> Callable[[Random, int], list[str]]:
    return lambda rng, n: [",".join([spelling] * 16) % tuple(row) for row in rng.normal(size=(n, 16)).tolist()]


def _mixed(rng: Random, n: int) -> list[str]:
    rows = zip(rng.integers(0, 10**9, n).tolist(), rng.random(n).tolist(), _sentences(_LATIN, 6)(rng, n))
    return [f'{i},{i % 10},{x:.3f},{f"{x * 50:.1f}" * (i % 7 > 0)},c{i % 300},"{text}, ok"' for i, x, text in rows]


def _pairs(rng: Random, n: int) -> list[str]:
    rows = zip(rng.integers(1, 300, (n, 30)).cumsum(axis=1).tolist(), rng.random((n, 30)).tolist())
    return [" ".join([str(row[0][0] % 2), *(f"{i}:{x:.6g}" for i, x in zip(*row))]) for row in rows]


_LATIN = "abcdefghijklmnopqrstuvwxyz"
_FLOATS = {f"x{i}": "float32" for i in range(16)}
_MIXED = {"id": "int64", "label": "int64", "score": "float32", "age": "float32", "city": "str", "text": "str"}
NUM_FEATURES = 9000

WORKLOADS = {
    "lines": Workload(_sentences(_LATIN, 14), 2_048_000),
    "lines_small": Workload(_sentences(_LATIN, 14), 4096, files=1),
    "lines_cyrillic": Workload(_sentences("абвгдежзиклмнопрстуф", 14), 819_200),
    "lines_long": Workload(_sentences(_LATIN, 500), 40_960),
    "csv": Workload(_floats("%.6f"), 819_200, _FLOATS),
    "csv_small": Workload(_floats("%.6f"), 4096, _FLOATS, files=1),
    "csv_17_digits": Workload(_floats("%r"), 409_600, _FLOATS),
    "csv_mixed": Workload(_mixed, 819_200, _MIXED),
    "libsvm": Workload(_pairs, 204_800, files=1),
    "libsvm_small": Workload(_pairs, 4096, files=1),
    "lines_3gb": Workload(_sentences(_LATIN, 14), _BLOCK, files=1, copies=700),
    "csv_3gb": Workload(_floats("%.6f"), _BLOCK, _FLOATS, files=1, copies=390),
    "libsvm_3gb": Workload(_pairs, _BLOCK, files=1, copies=145),
}


def write(name: str, folder: Path) -> None:
    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    for file in range(workload.files):
        with open(folder / f"data-{file}", "wb") as out:
            out.write(f"{','.join(workload.columns)}\n".encode() if workload.columns else b"")
            count = workload.records // workload.files
            for start in range(0, count, _BLOCK):
                block = "".join(f"{line}\n" for line in workload.lines(rng, min(_BLOCK, count - start))).encode()
                out.writelines([block] * workload.copies)


def tally_pairs(batch: dict[str, Any]) -> tuple[int, float]:
    """For a batch of LibSVM lines as tensors."""
    return len(batch["label"]), sum(float(batch[name].double().sum()) for name in ("label", "indices", "values"))


def tally(batch: dict[str, Any]) -> tuple[int, float]:
    """For a batch of lines or CSV rows: its rows, and the sum of its numbers and of its strings' sizes."""

    def total(values: Any) -> float:
        if isinstance(values[0], str | bytes):
            return len("".join(values).encode() if isinstance(values[0], str) else b"".join(values))
        return float(np.abs(np.asarray(values)).sum(dtype=np.float64))

    return len(next(iter(batch.values()))), sum(map(total, batch.values()))
