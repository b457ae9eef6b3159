"""Kaldi archives, for looking at. They have no index, so only their start or a small one can be read by number."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._support.lazy import lazy
from ...columns.column import Columns, from_records
from ...errors import Place
from ...features import Feature
from ...plan.order import Layout
from ...sources.base import Origin, Source, digest
from ...storage.paths import NOT_DATA, DataFile, Files, find_files
from .ark import Entry, read_archive

_HELD_BYTES = 32 << 20


class KaldiSource(Origin):
    """With `most`, only that many entries."""

    format = "Kaldi"

    def __init__(self, files: Sequence[DataFile], most: int | None = None) -> None:
        super().__init__()
        self.files, self._most = list(files), most

    @classmethod
    def open(cls, files: Files, storage_options: Mapping[str, Any] | None = None) -> KaldiSource:
        return cls(find_files(files, (*NOT_DATA, "*.scp"), storage_options))

    @lazy
    def _entries(self) -> list[Entry]:
        return list(itertools.islice(itertools.chain.from_iterable(map(read_archive, self.files)), self._most))

    @lazy
    def features(self) -> dict[str, Feature]:
        matrix = next((entry.matrix for entry in self._entries if len(entry.matrix)), np.empty((0, 0), np.float32))
        return {"id": Feature("str"), "tensor": Feature(matrix.dtype, (None, matrix.shape[1]))}

    @lazy
    def layout(self) -> Layout:
        if self._most is not None:
            return Layout(np.array([len(self._entries)]), np.array([sum(e.matrix.nbytes for e in self._entries)]))
        counts = [sum(1 for _ in read_archive(file)) for file in self.files]
        return Layout(np.array(counts), np.array([file.size for file in self.files]))

    @property
    def fingerprint(self) -> str:
        return digest(self.layout.counts, self.layout.sizes)

    def load(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        columns = from_records([{"id": self._entries[i].key, "tensor": self._entries[i].matrix} for i in ids.tolist()])
        return {name: columns[name] for name in names}

    def place(self, record: int) -> Place:
        return self._entries[record].place

    def preview(self, count: int) -> Source:
        is_held = self._most is not None or sum(file.size for file in self.files) <= _HELD_BYTES
        return self if is_held else KaldiSource(self.files, count)
