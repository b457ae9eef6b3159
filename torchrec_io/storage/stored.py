"""The arrays in the entries of a set of files, by name."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from .._support.lazy import lazy
from ..columns.column import offsets_of
from ..errors import CorruptRecordError, Place
from . import building
from .datafile import DataFile
from .entries import CRCS, Entry
from .mirror import Mirror
from .pages import Packing

if TYPE_CHECKING:
    from .index import Format


class Stored:
    """Thread-safe. `entries` has one for each of the format's files."""

    def __init__(self, form: Format, entries: list[Entry]) -> None:
        self.entries, self._scratch = entries, form.scratch
        self._form = copy.copy(form)  # It lacks the index, which would otherwise be freed only by the collector.
        self._columns: dict[str, Mirror | int | None] = {}
        self._renewed: dict[DataFile, Entry] = {}

    def column(self, name: str) -> Mirror | int | None:
        """A number if it is that everywhere, and None unless every file has it."""
        if name not in self._columns:
            self._columns.setdefault(name, self._column(name))
        return self._columns[name]

    def _column(self, name: str) -> Mirror | int | None:
        packings = [packing for entry in self.entries if (packing := entry.packing(name))]
        if len(packings) < len(self.entries):
            return None
        used = [packing for packing in packings if packing.length]
        if all(packing.is_constant and packing.low == used[0].low for packing in used):
            return used[0].low if used else 0
        return self.mirror(name, packings, np.min_scalar_type(max(packing.high for packing in packings) + 1))

    def page_crcs(self, file: int, first: int, stop: int) -> np.ndarray | None:
        mirror, firsts = self._crcs
        return mirror.take(np.arange(*firsts[file : file + 2])[first:stop]) if firsts[file] < firsts[file + 1] else None

    @lazy
    def _crcs(self) -> tuple[Mirror, np.ndarray]:
        packings = [entry.packing(CRCS) or Packing(0, 0, 0, 0, 0, 0) for entry in self.entries]
        return self.mirror(CRCS, packings, np.int64), offsets_of([packing.length for packing in packings])

    def mirror(self, name: str, packings: list[Packing], dtype: Any) -> Mirror:
        digests = [entry.note["digest"] for entry in self.entries]
        key = hashlib.sha256(repr((digests, name, packings)).encode()).hexdigest()[:16]
        return Mirror(self.entries, packings, dtype, self._scratch, key, functools.partial(self.mended, name))

    def mended(self, name: str, file: int, first: int, stop: int) -> np.ndarray:
        """Pages that are damaged or gone: from the saved index as it is now, or else from a scan of their file."""
        form, old = self._form, self.entries[file]
        described = form.files[file]

        def others() -> Iterator[Entry | None]:
            yield self._renewed.get(described)
            with contextlib.suppress(FileNotFoundError, ValueError):
                self._renewed = {
                    **form.saved_entries(),
                    **{f: e for f, e in self._renewed.items() if not e.holder.file},
                }
                yield self._renewed.get(described)
            scanned = building.with_sums(form, described, building.build(form, [described])[0][0])
            self._renewed[described] = scanned
            yield scanned

        for entry in filter(None, others()):
            packing, wanted = entry.packing(name), old.packing(name)
            if packing and wanted and packing[1:] == wanted[1:] and entry.note["digest"] == old.note["digest"]:
                if (values := entry.values(packing, first, stop)) is not None:
                    return values
        raise CorruptRecordError("its saved index is damaged or gone; call save_index() again", Place(described.path))
