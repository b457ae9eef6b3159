"""One array of all the files' entries, unpacked a page at a time as its values are asked for."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._native.jit import I64, I64Out, kernel
from .._native.mapping import drop_pages, map_file
from .._native.search import find_cell
from .._support.machine import PORTABLE
from ..columns.column import offsets_of
from .entries import Entry
from .locks import locked
from .pages import PAGE, Packing, read_ranges
from .scratch import Scratch

_PRIVATE = 1 << 20
_MOST_RESIDENT = 64 << 20
_PAGES_AT_ONCE = 32


class Mirror:
    """`values` has each value plus one, and 0 for those not loaded. Thread-safe, as a value is only ever set once.

    Unless it is small and near, it is the map of a sparse file, so a process and its workers load each page once.

    Args:
        key: names the array among all that use `scratch`.
        mend: gives the values of some pages of a file in another way, if those in its entry are damaged.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        packings: Sequence[Packing],
        dtype: Any,
        scratch: Scratch,
        key: str,
        mend: Callable[[int, int, int], np.ndarray],
    ) -> None:
        self._entries, self._packings, self._scratch, self._key, self._mend = entries, packings, scratch, key, mend
        self._firsts = offsets_of([packing.length for packing in packings])
        self._first_pages = offsets_of([packing.pages for packing in packings])
        size = int(self._firsts[-1]) * np.dtype(dtype).itemsize
        is_far = size and any(entry.holder.is_far(entry.at) for entry in entries)
        self._path = scratch.path(key) if (size > _PRIVATE or is_far) and not PORTABLE else None
        self._resident = 0
        if self._path:
            with locked(self._path) as descriptor:
                os.ftruncate(descriptor, size)
                self._map = map_file(descriptor, size, writable=True)
        self.values = (self._map if self._path else np.zeros(size, np.uint8)).view(dtype)

    def take(self, places: np.ndarray) -> np.ndarray:
        found = self.values.take(places)
        if not found.all():
            self.load(places)
            found = self.values.take(places)
        return np.subtract(found, 1, dtype=np.int64)

    def load(self, places: np.ndarray) -> None:
        """Afterwards the values at these places are there."""
        with self._scratch.locked(self._key) if self._path else contextlib.nullcontext():
            missing = np.ascontiguousarray(places[self.values.take(places) == 0], np.int64)
            wanted = np.zeros(self._first_pages[-1], np.int64)
            _mark_pages(self._firsts, self._first_pages, missing, wanted)
            pages = np.flatnonzero(wanted)
            files = self._first_pages.searchsorted(pages, "right") - 1
            spans: list[list[int]] = []
            for file, page in zip(files.tolist(), (pages - self._first_pages[files]).tolist()):
                if spans and (last := spans[-1])[0] == file and last[2] == page < last[1] + _PAGES_AT_ONCE:
                    last[2] += 1
                else:
                    spans.append([file, page, page + 1])
            read_ranges([self._range(*span) for span in spans], lambda number, data: self._fill(spans[number], data))

    def _range(self, file: int, first: int, stop: int) -> Any:
        entry, packing = self._entries[file], self._packings[file]
        return entry.holder, entry.at + packing.start_of(first), entry.at + packing.start_of(stop)

    def _fill(self, span: list[int], data: Any) -> None:
        file, first, stop = span
        found = self._packings[file].unpack(first, stop, data, self._entries[file].seed)
        found = self._mend(file, first, stop) if found is None else found
        start = int(self._firsts[file]) + first * PAGE
        out = self.values[start : start + len(found)]
        if self._path:
            self._make_room(start * out.itemsize, out.nbytes)
        np.add(found, 1, out=out, casting="unsafe")  # Unlike a copy, it never leaves half a value for others to see.

    def _make_room(self, start: int, size: int) -> None:
        """A full disk must raise here, as writing to the map would end the process."""
        assert self._path
        with contextlib.suppress(FileNotFoundError), open(self._path, "r+b", buffering=0) as file:
            try:
                getattr(os, "posix_fallocate", lambda *_: None)(file.fileno(), start, size)
            except OSError as error:
                cause = f"the index cannot be unpacked ({error.strerror}); free some space, or set TMPDIR"
                raise OSError(error.errno, cause, str(self._path)) from None
        self._resident += size
        if self._resident > _MOST_RESIDENT:
            self._resident = 0
            drop_pages(self._map)


@kernel
def _mark_pages(firsts: I64, first_pages: I64, places: I64, wanted: I64Out) -> None:
    file = 0
    for place in places:
        if not firsts[file] <= place < firsts[file + 1]:
            file = find_cell(firsts, place)
        wanted[first_pages[file] + (place - firsts[file]) // PAGE] = 1
