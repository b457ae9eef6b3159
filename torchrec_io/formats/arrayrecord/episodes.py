"""Runs of steps from episodes that are compressed as a whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...columns.column import Columns
from ...columns.cuts import Cut
from ..tfrecord.episodes import Episodes


class WholeEpisodes(Episodes):
    """No step can be read alone, but only those that are wanted are decoded."""

    def _by_table(self, source: Any, ids: np.ndarray, names: Sequence[str], cut: Cut) -> Columns | None:
        return None

    def _whole(self, source: Any, ids: np.ndarray, names: Sequence[str], cut: Cut) -> Columns:
        return self._decode(self._excerpter.from_payloads(source._payloads(ids), self._stored(names), cut), names, cut)
