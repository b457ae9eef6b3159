"""Reading many byte ranges of many files into one buffer, in one call and with no file left open.

Large ranges are read with `pread`. Small ones, for which a system call each would be most of the work, come from a
memory map, under `guard` in case the file shrinks. Those of files that have no local copy are requested one by one.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from .._native import guard
from .._native.crc import crc32c_fetching
from .._native.guard import has_faulted
from .._native.jit import I64, I64Out, U8Out, gil_kernel, helper, kernel
from .._native.mapping import drop_pages, map_file
from .._native.memory import (
    SLACK,
    address,
    address_of,
    bytes_at,
    c_function,
    clear,
    copy,
    item,
    load32,
    load64,
    prefetch_range,
    set_item,
    store8,
    with_slack,
)
from .._support.machine import usable_memory
from .._support.threads import REQUESTS, in_threads
from ..columns.blobs import Blobs
from ..columns.column import offsets_of
from ..errors import CorruptRecordError, Place
from . import cache
from .copies import Copies
from .datafile import DataFile
from .extents import FILE_SHIFT, Extent, Extents, Known
from .readahead import Ranges, ReadAhead
from .staging import TRAILER, staged_path

_LINUX = sys.platform == "linux"
_SMALL_RANGE = 256 << 10
_MAX_MAPPED_FILES = 16384
# Data stays mapped if it takes at most this share of memory. If not, its pages are dropped each time so much is read.
_KEPT_SHARE, _MAX_RESIDENT = 0.25, 2 << 30
_PREFETCHED = 8
_SECOND, _SPARE_LOOKS, _SECONDS_SAVED = 10**9, 8, 16  # So many more looks a second, which may be saved up.
_WORTH_OVERLAPPING = 4096
_STATX = 256  # The bytes at the start of a kernel's work space that `statx` fills.
_REQUEST_COST, _JOINED_GAP = 64 << 10, 16 << 10  # In bytes.
_TRIES = 16  # Another process may remove a copy from the cache before it is read.
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK  # A file may have been replaced by a pipe.

# The columns of a Reader's table. A file is not ready while its path's address is 0.
_PATH, _SIZE, _MODIFIED, _MAP, _COLUMNS = range(5)
_ANY_TIME = -(1 << 62)

_open = c_function("open", 2, types.int32)
_close = c_function("close", 1, types.int32)
_lseek = c_function("lseek", 3)
_pread = c_function("pread", 4)
_statx = c_function("statx", 5, types.int32)


class Checksums(NamedTuple):
    """Asks for the CRC-32C of each range less `front` and `back` bytes. `out` keeps -1 where it is not worked out.

    For a large range it costs little, since the next one is fetched from memory meanwhile.
    """

    front: int
    back: int
    out: np.ndarray


NO_CHECKSUMS = Checksums(0, 0, np.empty(0, np.int64))


class View(NamedTuple):
    """Ranges in guarded maps. What was read from them counts only if `is_sound` says so afterwards.

    `addresses` and `ends` are where they lie. `starts` and `stops` are where they would lie in a copy of `size` bytes.
    """

    addresses: np.ndarray
    ends: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    size: int
    is_sound: Callable[[], bool]


class _Checks:
    """When to look whether mapped files with checksums have changed, which on a network is a round trip for each.

    Each is looked at once a second and in each lap, and after every read for as long as that makes few looks.
    """

    def __init__(self, files: int) -> None:
        self._looked, self._owed = np.zeros(files, np.int64), np.zeros(files, np.uint8)
        self._spent = self._lap = 0

    def new_lap(self) -> None:
        self._lap = time.monotonic_ns()

    def passed(self, table: np.ndarray, files: np.ndarray) -> bool:
        """Whether no map has faulted, and those of the files that are due are unchanged. Ask after reading."""
        now = time.monotonic_ns()
        since = max(now - _SECOND, self._lap)
        cost = min(len(files), len(self._looked)) * _SECOND // _SPARE_LOOKS
        spent = max(self._spent, now - _SECONDS_SAVED * _SECOND) + cost
        if spent <= now:
            self._spent, since = spent, now
        if not _any_due(files, self._looked, self._owed, since):
            return guard.arm()
        return _look(table, files, self._looked, since, now, np.empty(_STATX, np.uint8))

    def doubtful(self, table: np.ndarray) -> list[int]:
        """Look at the files that were read since their last look, and list them unless all are unchanged."""
        files, now = np.flatnonzero(self._owed), time.monotonic_ns()
        self._owed[files] = 0
        is_fine = not len(files) or _look(table, files, self._looked, now, now, np.empty(_STATX, np.uint8))
        return [] if is_fine else files.tolist()


class Reader:
    """Files, with the compression and plain size of each. Thread-safe.

    Args:
        crcs, verify: for the plain copies of compressed and remote files, as `staging.stage` takes them.
        held: for a preview, the start of each file's plain bytes, or None to request them. No copy is then made.
    """

    def __init__(
        self,
        files: Sequence[DataFile],
        compressions: Sequence[str | None],
        sizes: Sequence[int],
        mean_range: float,
        crcs: Sequence[int | None],
        verify: bool,
        held: Sequence[bytes | None] = (),
    ) -> None:
        self._files, self._sizes, self._held = files, sizes, held
        self._copies = Copies(files, compressions, sizes, crcs, verify)
        self.staged = self._copies.staged
        self.extents = Extents(files, compressions.__getitem__, crcs, verify)
        self._is_plain = np.array([not packed and file.has_ranges for file, packed in zip(files, compressions)], bool)
        self._extent_table: tuple[Known | None, np.ndarray] = None, np.empty(0)
        self._requested, self._maps_extents = 0, False
        self._read_ahead = ReadAhead(len(files), self._local_path)
        self._table = np.zeros((len(files), _COLUMNS), np.int64)
        self._checks = _Checks(len(files))
        self._paths: dict[tuple[int, str], np.ndarray] = {}
        self._maps: dict[int, tuple[Any, np.ndarray]] = {}
        self._resident, self._is_large = 0, sum(sizes) > max(_MAX_RESIDENT, _KEPT_SHARE * usable_memory())
        # A map would keep the space of a copy that the cache has removed.
        self._copies_fit = self._copies.size < cache.limit() // 2
        small = mean_range < _SMALL_RANGE and len(files) <= _MAX_MAPPED_FILES
        self._mapped = bool(guard.AVAILABLE and small and self._copies_fit)

    def gather(
        self, files: np.ndarray, starts: np.ndarray, sizes: np.ndarray, checksums: Checksums = NO_CHECKSUMS
    ) -> Blobs:
        """Range i is `sizes[i]` bytes at `starts[i]` of file `files[i]`. All three are int64 arrays.

        The ranges lie end to end in a buffer that ends in `SLACK`.
        """
        if self._held:
            return self.request(files, starts, sizes)
        if (known := self.extents.current()) and (inside := (found := known.holding(files, starts, sizes)) >= 0).any():
            if inside.all():
                return self._from_extents(known, found, starts, sizes, checksums)
            parts = [self.gather(files[rows], starts[rows], sizes[rows]) for rows in (inside, ~inside)]
            return _merged(parts, np.argsort(~inside, kind="stable").argsort())
        bounds, maps = np.empty(len(files) + 1, np.int64), self._maps  # The name keeps the maps alive while we read.
        table = self._table.reshape(-1)
        is_ready = _lay_out(table, files, sizes, bounds)
        if self._copies.size and not (is_ready and self._copies_fit) and self._is_worth_requesting(files, sizes):
            return self.request(files, starts, sizes)
        if not is_ready and self._copies_fit:
            self._prepare_all(np.unique(files[self._table[files, _PATH] == 0]))
        total = int(bounds[-1])
        if self._copies.size:
            self._copies.note_read(files, total)
        work = np.empty(_STATX + len(self._table), np.uint8)
        buffer = np.empty(total + SLACK, np.uint8)
        if self._mapped and maps is self._maps and guard.arm():
            has_checksums = len(checksums.out) > 0
            copied = _copy_mapped(table, files, starts, bounds, buffer, work[:0] if has_checksums else work, *checksums)
            if copied and (not has_checksums or self._checks.passed(table, files)):
                self._count_resident(total)
                return Blobs(buffer, bounds[:-1], bounds[1:])
            checksums.out.fill(-1)
        order, tries = files.argsort(kind="stable"), Counter[int]()
        while (done := _read(table, files, starts, bounds, order, buffer, work)) < len(order):
            order = order[done:]
            file = int(files[order[0]])
            chosen = self._copies.next_few(np.unique(files[order])) if self.staged[file] else files[order[:1]]
            order = order[np.argsort(~np.isin(files[order], chosen), kind="stable")] if self.staged[file] else order
            file = int(chosen[0])
            if tries[file] == (_TRIES if self.staged[file] else 1):
                raise self._explain(file, int(starts[order[0]]), int(sizes[order[0]]))
            tries[file] += 1
            self._copies.refuse_thrashing(file, files)
            self._prepare_all(chosen)
        return Blobs(buffer, bounds[:-1], bounds[1:])

    @property
    def has_maps(self) -> bool:
        return bool(self._mapped and self._maps)

    def view(self, files: np.ndarray, starts: np.ndarray, sizes: np.ndarray, front: int, back: int) -> View | None:
        """The addresses of ranges, less `front` and `back` bytes, if all are mapped. Only for data with checksums."""
        maps, table = self._maps, self._table.reshape(-1)
        if not (self.has_maps and guard.arm()):
            return None
        addresses, ends, firsts, stops = found = np.empty((4, len(files)), np.int64)
        total = _find_in_maps(table, files, starts, sizes, front, back, found.reshape(-1))
        if total < 0 or maps is not self._maps:
            return None

        def is_sound(maps: Any = maps) -> bool:  # It keeps the maps alive.
            if self._copies.size:
                self._copies.note_read(files, total)
            self._count_resident(total)
            return self._checks.passed(table, files)

        return View(addresses, ends, firsts, stops, total, is_sound)

    def _is_worth_requesting(self, files: np.ndarray, sizes: np.ndarray) -> bool:
        """Ranges that nothing announced are asked for one by one, until that has cost a part of what copies would.

        Beside extents they are few, so they always are.
        """
        distinct = np.unique(files)
        is_possible = self._is_plain[distinct].all() and not any(
            self.extents.page_crcs(file, 0, 0) is not None
            for file in distinct.tolist()  # Those must be checked.
        )
        absent = self._copies.absent(distinct) if is_possible else 0
        self._requested += (
            int(sizes.sum()) + _REQUEST_COST * min(len(files), 1 + int((np.diff(files) != 0).sum())) if absent else 0
        )
        return absent > 8 * self._requested * (self.extents.current() is None) or (
            absent > 0 and max(self._sizes[file] for file in distinct) + TRAILER > cache.limit()
        )

    def _from_extents(
        self, known: Known, found: np.ndarray, starts: np.ndarray, sizes: np.ndarray, checksums: Checksums
    ) -> Blobs:
        seen, rows = self._extent_table
        if seen is not known:
            rows = np.array(
                [extent.ready[0] if extent.ready else (0,) * _COLUMNS for extent in known.extents], np.int64
            )
            self._extent_table = known, rows
        table, starts, bounds = (
            rows.reshape(-1),
            starts - (known.keys[found] & (1 << FILE_SHIFT) - 1),
            offsets_of(sizes),
        )
        work, buffer = np.empty(_STATX + len(rows), np.uint8), np.empty(bounds[-1] + SLACK, np.uint8)

        def prepare(numbers: list[int]) -> None:
            self.extents.make_all([known.extents[number] for number in numbers])
            for number in numbers:
                rows[number] = self._open_extent(known.extents[number])

        absent = []
        for number in np.unique(found[rows[found, _PATH] == 0]).tolist():
            if known.extents[number].was_there:
                rows[number] = self._open_extent(known.extents[number])
            else:
                absent.append(number)
        if absent:
            prepare(absent)
        if self._maps_extents and guard.arm():
            if _copy_mapped(table, found, starts, bounds, buffer, work, *checksums):
                return Blobs(buffer, bounds[:-1], bounds[1:])
            checksums.out.fill(-1)
        order, tries = found.argsort(kind="stable"), Counter[int]()
        while (done := _read(table, found, starts, bounds, order, buffer, work)) < len(order):
            order = order[done:]
            tries[number := int(found[order[0]])] += 1
            if tries[number] > _TRIES:
                place = Place(self._files[known.extents[number].file].path, offset=known.extents[number].start)
                raise CorruptRecordError("the file ends before the records that its index gives it", place)
            prepare([number])
        return Blobs(buffer, bounds[:-1], bounds[1:])

    def _open_extent(self, extent: Extent) -> tuple[int, ...]:
        """Its row of a table. A copy never changes, so its time is not looked at."""
        if not extent.ready:
            name, mapped = np.frombuffer(os.fsencode(extent.path) + b"\0", np.uint8), None
            try:
                with open(extent.path, "rb", buffering=0) as copy:
                    size = os.fstat(copy.fileno()).st_size
                    with contextlib.suppress(OSError):
                        if self._maps_extents and guard.guard(fresh := map_file(copy.fileno(), size)):
                            mapped = fresh
            except FileNotFoundError:
                return (0,) * _COLUMNS
            ready = (address_of(name), size, _ANY_TIME, 0 if mapped is None else address_of(mapped)), name, mapped
            extent.ready = extent.kept.setdefault(len(extent.kept) if extent.is_suspect else 0, ready)
        return extent.ready[0]

    def request(self, files: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> Blobs:
        """`gather`, but it asks for just these ranges and copies no file. Each file must be uncompressed or held."""
        order = np.lexsort((starts, files))
        keys = (files[order] << FILE_SHIFT) + starts[order]
        reach = np.maximum.accumulate(keys + sizes[order])
        heads = np.flatnonzero(keys > np.append(-1 - _JOINED_GAP, reach[:-1]) + _JOINED_GAP)
        counts, lengths = (
            np.diff(heads, append=len(keys)),
            reach[np.append(heads[1:], len(keys))[: len(heads)] - 1] - keys[heads],
        )
        edges = offsets_of(lengths)
        buffer = np.zeros(edges[-1] + SLACK, np.uint8)

        def read(run: int) -> None:
            file, start = divmod(int(keys[heads[run]]), 1 << FILE_SHIFT)
            at, stop, held = int(edges[run]), start + int(lengths[run]), self._held[file] if self._held else None
            for piece in (
                self._files[file].pieces(start, min(stop, self._files[file].size))
                if held is None
                else [held[start:stop]]
            ):
                buffer[at : (at := at + len(piece))] = np.frombuffer(piece, np.uint8)
            if at < edges[run + 1]:
                raise self._files[file].changed(start + at - int(edges[run]))

        in_threads(read, range(len(heads)), 2 * REQUESTS * any(file.is_remote for file in self._files[:1]))
        places = (keys + (edges[:-1] - keys[heads]).repeat(counts))[order.argsort()]
        return _merged([Blobs(buffer, places, places + sizes)], slice(None))

    def fetch(self, files: np.ndarray, starts: np.ndarray, stops: np.ndarray, total: int) -> None:
        """Start to bring in these ranges. `total` is the bytes of all that the pass fetches or inflates."""
        wanted = self.staged[files]
        files, starts, stops = files[wanted], starts[wanted], stops[wanted]
        whole = [file for file in np.unique(files).tolist() if self._copies.is_best_whole(file, total)]
        if (is_whole := np.isin(files, whole)).any():
            self._copies.expect(files[is_whole])
        self._maps_extents = total < cache.limit() // 2 and guard.AVAILABLE
        if not is_whole.all():
            self.extents.expect(list(zip(*(each[~is_whole].tolist() for each in (files, starts, stops)))))

    def prefetch(self, ids: np.ndarray, ranges: Callable[[np.ndarray], Ranges]) -> None:
        """Start to bring in these records, whose files, starts and sizes `ranges` tells. It does not wait."""
        if self._held:
            return
        if self._copies.size and not (self._copies_fit and self._table[:, _PATH].all()):
            self._copies.expect(ranges(ids)[0])
        self._read_ahead.expect(ids, ranges)

    def end_lap(self, last: bool) -> None:
        """The reader has been once round the data. After the last lap, nothing more is brought in."""
        self._copies.end_lap(last)
        self._checks.new_lap()
        if last:
            self._read_ahead.stop()
            self.extents.stop()

    def confirm(self) -> None:
        """Raise if a file has changed since reads that no look has followed. One that is gone kept its map."""
        for file in self._checks.doubtful(self._table.reshape(-1)):
            if not self.staged[file] and os.path.exists(self._files[file].path):
                self._files[file].check_unchanged()

    def restage(self, file: int) -> bool:
        """Replace a file's plain copy, in case the copy is what is damaged. Says whether it has one."""
        if self.extents.distrust(file):
            self._extent_table = None, np.empty(0)
            return True
        if has_copy := bool(self.staged[file] and not self._held and self._table[file, _PATH]):
            self._copies.distrust(file)
            self._prepare(file)
        return has_copy

    def _local_path(self, file: int) -> str:
        return str(staged_path(self._files[file])) if self.staged[file] else self._files[file].path

    def _prepare_all(self, files: np.ndarray) -> None:
        in_threads(self._prepare, files.tolist(), self._copies.threads if self.staged[files].any() else 0)

    def _prepare(self, file: int) -> None:
        described, size, start = self._files[file], self._sizes[file], 0
        path = str(self._copies.make(file)) if self.staged[file] else described.path
        try:
            descriptor = os.open(path, _OPEN_FLAGS)
        except FileNotFoundError:
            if self.staged[file]:  # Reading will fail, and try again.
                return
            raise described.changed(None) from None
        try:
            found = os.fstat(descriptor)
            if not self.staged[file] and (found.st_size, found.st_mtime_ns) != (size, described.modified_ns):
                raise described.changed(found.st_size)
            if self._mapped and size:
                start = self._map(file, descriptor, size, (found.st_ino, found.st_mtime_ns))
        finally:
            os.close(descriptor)
        name = self._paths.setdefault((file, path), np.frombuffer(os.fsencode(path) + b"\0", np.uint8))
        self._table[file, _SIZE:] = size + TRAILER * self.staged[file], found.st_mtime_ns, start
        self._table[file, _PATH] = address_of(name)

    def _map(self, file: int, descriptor: int, size: int, identity: Any) -> int:
        """The address of the file's map. Where that fails, or a copy has been replaced, all files go by `pread`."""
        with contextlib.suppress(OSError):
            guarded = guard.guard(fresh := map_file(descriptor, size))
            known, mapped = self._maps.setdefault(file, (identity, fresh)) if guarded else (None, fresh)
            if known == identity:
                return address_of(mapped)
        self._mapped, self._maps = False, {}
        return 0

    def _count_resident(self, size: int) -> None:
        self._resident += size
        if self._is_large and self._resident > _MAX_RESIDENT:
            self._resident = 0
            for _, mapped in list(self._maps.values()):
                drop_pages(mapped)

    def _explain(self, file: int, start: int, size: int) -> Exception:
        """The error for a range that could not be read. If the operating system has a reason, that is raised."""
        described = self._files[file]
        with open(self._local_path(file), "rb") as opened:
            found = len(os.pread(opened.fileno(), size, start))
        return CorruptRecordError(f"reading {size} bytes failed or gave {found}", Place(described.path, offset=start))


def _merged(parts: Sequence[Blobs], order: Any) -> Blobs:
    """The values of all the parts, in some order, end to end in a buffer that ends in `SLACK`."""
    shifts = offsets_of([len(part.buffer) for part in parts])
    starts, stops = (
        np.concatenate([getattr(p, side) + at for p, at in zip(parts, shifts)])[order] for side in ("starts", "stops")
    )
    buffer = np.concatenate([part.buffer for part in parts]) if len(parts) > 1 else parts[0].buffer
    data, bounds = Blobs(buffer, starts, stops).join()
    return Blobs(with_slack(data.data), bounds[:-1], bounds[1:])


@gil_kernel
def _lay_out(table: I64, files: I64, sizes: I64, bounds: I64Out) -> bool:
    """Work out where each range goes, and say whether all their files are ready."""
    ready = True
    bounds[0] = 0
    for i in range(len(files)):
        bounds[i + 1] = bounds[i] + sizes[i]
        ready &= table[files[i] * _COLUMNS + _PATH] != 0
    return ready


@helper
def _is_unchanged(table: I64, file: int, work: U8Out) -> bool:
    """Compare the file's size and time with the table's. This is asked after reading, so it covers what was read."""
    row = file * _COLUMNS
    if not _LINUX or table[row + _MODIFIED] == _ANY_TIME:
        return True
    if _statx(-100, table[row + _PATH], 0, 0x240, address(work, 0, _STATX)):  # AT_FDCWD; STATX_SIZE | STATX_MTIME
        return False
    modified = load64(work, 112) * 1_000_000_000 + load32(work, 120)
    return load64(work, 40) == table[row + _SIZE] and table[row + _MODIFIED] == modified


@gil_kernel
def _any_due(files: I64, looked: I64, owed: U8Out, since: int) -> bool:
    """Those that are not due are marked as `owed` a look."""
    due = False
    for i in range(len(files)):
        if item(looked, item(files, i)) <= since:
            due = True
        else:
            store8(owed, item(files, i), 1)
    return due


@kernel
def _look(table: I64, files: I64, looked: I64Out, since: int, now: int, work: U8Out) -> bool:
    for file in files:
        if looked[file] <= since:
            if not _is_unchanged(table, file, work):
                looked[file] = 0
                return False
            looked[file] = now + 1
    return not has_faulted()


@gil_kernel
def _find_in_maps(table: I64, files: I64, starts: I64, sizes: I64, front: int, back: int, found: I64Out) -> int:
    """Fill in the four arrays of a `View`, and return its size or -1."""
    total, count = 0, len(files)
    for i in range(len(files)):
        row, start, size = item(files, i) * _COLUMNS, item(starts, i), item(sizes, i)
        mapped = item(table, row + _MAP) if item(table, row + _PATH) else 0
        if not mapped or start < 0 or size < front + back or start + size > item(table, row + _SIZE):
            return -1
        set_item(found, i, mapped + start + front)
        set_item(found, count + i, mapped + start + size - back)
        set_item(found, 2 * count + i, total + front)
        set_item(found, 3 * count + i, total + size - back)
        total += size
    return total


@kernel
def _copy_mapped(
    table: I64, files: I64, starts: I64, bounds: I64, out: U8Out, work: U8Out, front: int, back: int, crcs: I64Out
) -> bool:
    """Without `work`, which needs a byte for each file, it is left to the caller to see that they are unchanged."""
    seen = work[_STATX:]
    clear(seen, 0, len(seen))
    ahead = 0
    for i in range(len(files)):
        # Random reads wait on memory, so ask early for the start of the next few ranges.
        while ahead < min(i + _PREFETCHED, len(files)):
            source = table[files[ahead] * _COLUMNS + _MAP] + starts[ahead]
            prefetch_range(source, source + bounds[ahead + 1] - bounds[ahead])
            ahead += 1
        row, size = files[i] * _COLUMNS, bounds[i + 1] - bounds[i]
        if not table[row + _MAP] or starts[i] < 0 or size < 0 or starts[i] + size > table[row + _SIZE]:
            return False
        if len(seen):
            seen[files[i]] = 1
        copy(out, bounds[i], bytes_at(table[row + _MAP], table[row + _SIZE]), starts[i], size)
        if len(crcs) and size >= _WORTH_OVERLAPPING:
            after = min(i + 1, len(files) - 1)
            upcoming = table[files[after] * _COLUMNS + _MAP] + starts[after] + 1024
            crcs[i] = crc32c_fetching(out, bounds[i] + front, bounds[i + 1] - back, upcoming)
    for file in range(len(seen)):
        if seen[file] and not _is_unchanged(table, file, work):
            return False
    return not has_faulted()


@kernel
def _read(table: I64, files: I64, starts: I64, bounds: I64, order: I64, out: U8Out, work: U8Out) -> int:
    """Read the ranges in `order`, which groups them by file, and return how many came before a file that failed."""
    done = 0
    while done < len(order):
        file = files[order[done]]
        if not table[file * _COLUMNS + _PATH]:
            return done
        descriptor = _open(table[file * _COLUMNS + _PATH], _OPEN_FLAGS)
        if descriptor < 0:
            return done
        k, sound = done, True
        while sound and k < len(order) and files[order[k]] == file:
            first = last = order[k]
            k += 1
            while k < len(order) and order[k] == last + 1 and files[last + 1] == file:
                if starts[last + 1] - starts[first] != bounds[last + 1] - bounds[first]:
                    break
                last += 1
                k += 1
            at, to = starts[first], bounds[first]
            while sound and to < bounds[last + 1]:
                size = min(bounds[last + 1] - to, 1 << 30)
                got = _pread(descriptor, address(out, to, size), size, at)
                sound = got > 0
                at += got
                to += got
        sound = sound and _lseek(descriptor, 0, 2) == table[file * _COLUMNS + _SIZE]
        _close(descriptor)
        if not (sound and _is_unchanged(table, file, work)):
            return done
        done = k
    return done
