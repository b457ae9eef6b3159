"""A sample of what the maps give, small enough to keep with a cache, which shows whether they still give the same."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..columns.column import Column, Columns
from ..features import Feature
from ..plan.permute import key_of, permute
from .results import values_of

_LEAST, _MOST, _ONE_IN = 8, 64, 32
_ROUNDING = {2: 1e-4, 4: 1e-6, 8: 1e-13}
"""By the bytes of a float, the share of a row's magnitude by which two machines' sums may differ."""

Summary = dict[str, dict[str, Any]]


def sample_ids(count: int) -> list[int]:
    """The first record, the last, and others at no fixed distance, which a pattern in the data cannot evade."""
    size = min(max(count // _ONE_IN, _LEAST), _MOST, count)
    return sorted({0, count - 1, *permute(np.arange(size), count, key_of("sample")).tolist()}) if count else []


def summary_of(columns: Columns, known: Mapping[str, Feature]) -> Summary:
    """For each feature, a digest of its types, shapes and exact values, and sums of its floats as JSON values."""
    return {name: _summary(column, None if column.loose else known[name]) for name, column in columns.items()}


def difference(old: Summary, new: Summary) -> str | None:
    """What the maps give otherwise, if anything."""
    if old.keys() != new.keys():
        return f"the keys {list(new)} instead of {list(old)}"
    for name, ours in new.items():
        if ours["digest"] != old[name]["digest"] or not all(map(_is_close, ours["sums"], old[name]["sums"])):
            return f"other values of {name!r}"
    return None


def _is_close(ours: list[float], theirs: list[float]) -> bool:
    return ours[:2] == theirs[:2] or all(abs(a - b) <= ours[2] for a, b in zip(ours[:2], theirs[:2]))


def _summary(column: Column, feature: Feature | None) -> dict[str, Any]:
    digest, sums = hashlib.sha256(), list[list[float]]()

    def add(value: Any) -> None:
        if isinstance(value, list) and not all(type(item) in (int, float) for item in value):
            digest.update(b"[")
            for item in value:
                add(item)
            digest.update(b"]")
        elif isinstance(value, str | bytes):
            data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
            digest.update(f"{isinstance(value, str)} {len(data)} ".encode() + data)
        elif (array := np.asarray(value)).dtype.kind not in "biufc":
            add(array.tolist() if array.ndim else type(value).__name__)
        else:
            digest.update(f"{array.dtype.name if array.size else ''} {array.shape}".encode())
            if array.dtype.kind in "fc" and array.size:
                array = np.stack([array.real, array.imag]) if array.dtype.kind == "c" else array
                finite = np.isfinite(array)
                floats.append(array[finite])
                array = np.where(finite, 0, np.where(np.isnan(array), 2, np.sign(array))).astype(np.int8)
            digest.update(array.tobytes())

    for value in values_of(column):
        floats: list[np.ndarray] = []
        add(value)
        if floats:
            with np.errstate(all="ignore"):
                flat = np.concatenate(floats, dtype=np.float64)
                found = float((flat * np.cos(np.arange(len(flat)))).sum()), float(np.abs(flat).sum())
            total, magnitude = (number if math.isfinite(number) else 0.0 for number in found)
            sums.append([total, magnitude, magnitude * _ROUNDING.get(floats[0].itemsize, 0)])
    add(column.present)
    add(repr(feature and (feature.dtype, feature.shape, feature.optional, feature.default, feature.length)))
    return {"digest": digest.hexdigest()[:16], "sums": sums}
