"""Statistics for each place along a feature's last axis, in bounded memory."""

from __future__ import annotations

import math
import warnings
from typing import NamedTuple

import numpy as np

_WIDEST = 16384
_MOST_KEPT_ROWS, _MOST_KEPT_VALUES = 1 << 18, 1 << 23
_VALUES_AT_ONCE = 1 << 18


class PerDimension(NamedTuple):
    """Arrays with an entry for each place along the last axis, over the finite values. They broadcast over a batch.

    `std` is NumPy's, without a correction. Beyond 262,144 vectors or 8 million values, the 1% and 99% quantiles come
    from a random sample of at least half as many.
    """

    mean: np.ndarray
    std: np.ndarray
    q01: np.ndarray
    q99: np.ndarray


class Dimensions:
    """Running totals. There is no result if the vectors differ in shape, or are very wide."""

    def __init__(self) -> None:
        self._shapes: set[tuple[int, ...]] = set()
        self._counts = self._means = self._squares = np.zeros(1)
        self._kept: list[np.ndarray] = []
        self._kept_rows, self._share, self._rng = 0, 1.0, np.random.default_rng(0)

    def add(self, values: np.ndarray, shape: tuple[int, ...]) -> None:
        """`values` are vectors of `shape`, end to end. It has one axis, or none if they are single numbers."""
        if not values.size or values.dtype.kind not in "biuf" or len(self._shapes) > 1:
            return
        self._shapes.add(shape)
        if len(self._shapes) > 1 or (width := math.prod(shape)) > _WIDEST:
            self._kept = []
            return
        rows, step = values.reshape(-1, width), _VALUES_AT_ONCE // width
        for start in range(0, len(rows), step):
            self._add_moments(rows[start : start + step])
            self._keep(rows[start : start + step], min(_MOST_KEPT_ROWS, _MOST_KEPT_VALUES // width))

    @np.errstate(over="ignore", invalid="ignore")
    def _add_moments(self, rows: np.ndarray) -> None:
        """Squares are summed round each part's own mean, since a sum of plain squares loses a small spread."""
        columns = np.array(rows.T, np.float64, order="C")
        columns[left_out := ~np.isfinite(columns)] = 0
        counts = len(rows) - np.count_nonzero(left_out, axis=1)
        means = columns.sum(axis=1) / counts.clip(1)
        columns -= means[:, None]
        columns[left_out] = 0
        weights, shifts = counts / (self._counts + counts).clip(1), means - self._means
        self._squares = self._squares + np.square(columns).sum(axis=1) + self._counts * weights * shifts * shifts
        self._means, self._counts = self._means + weights * shifts, self._counts + counts

    def _keep(self, rows: np.ndarray, most: int) -> None:
        """Every row so far has had the same chance to be kept."""
        self._kept.append(self._drawn(rows, self._share))
        self._kept_rows += len(self._kept[-1])
        while self._kept_rows > most:
            self._kept = [self._drawn(np.concatenate(self._kept), 0.5)]
            self._kept_rows, self._share = len(self._kept[0]), self._share / 2

    def _drawn(self, rows: np.ndarray, share: float) -> np.ndarray:
        return rows[self._rng.random(len(rows)) < share]

    def result(self) -> PerDimension | None:
        if not self._kept:
            return None
        kept, (shape,) = np.concatenate(self._kept), self._shapes
        dtype, kept = np.result_type(kept.dtype, np.float32), kept.astype(np.float64)
        kept[~np.isfinite(kept)] = np.nan
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A dimension may have no finite value.
            found = np.where(self._counts, self._means, np.nan), np.sqrt(self._squares / self._counts)
            quantiles = (np.nanquantile if np.isnan(kept).any() else np.quantile)(kept, [0.01, 0.99], axis=0)
            return PerDimension(*(array.astype(dtype).reshape(shape) for array in (*found, *quantiles)))
