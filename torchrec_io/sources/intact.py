"""`skip_damaged` for images: a scan finds the records whose images do not decode, and a subset leaves them out.

The scan is of the stored records, so that one result in the cache serves every chain. The subset comes where the
images are decoded, so that a split or a slice before it has the same bounds as without it.
"""

from __future__ import annotations

import collections
import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._support.generators import kept_generators
from .._support.lazy import lazy
from .._support.machine import usable_cores
from .._support.threads import map_ahead
from ..columns.column import Column, offsets_of
from ..errors import CorruptRecordError, SchemaError
from ..plan.order import Layout
from ..storage import cache
from .base import Derived, Source
from .combined import Concatenated
from .image_files import name_before, with_files
from .maps import Merging
from .reading import Ask
from .subsets import Chosen, Slice, runs

_SCAN_VERSION = 1
_NONE = np.empty(0, np.int64)


class _Fault(NamedTuple):
    """`origin` is the source of the files, and `record` its number there."""

    origin: Any
    record: int
    message: str


def without_broken_images(source: Source) -> Source:
    """A format's source, less the records that have a broken image in a feature with `encoding="image"`."""
    if not _may_skip(source):
        return source
    leaf: Any = source.leaves()[0]
    named = getattr(getattr(leaf, "request", None), "named", {})  # Other features are inferred, which takes a scan.
    features = source.features if source.is_self_describing else named
    names = [name for name, feature in features.items() if feature and feature.encoding == "image"]
    return Intact(source, names, is_decoded=True) if names else source


def without_broken_files(
    source: Source, names: Sequence[str], parts: tuple[Source, ...]
) -> tuple[Source, tuple[Source, ...]]:
    """The same for bytes that a transform is to decode. `parts` are those of a mix, and lose the same records."""
    if not (names and _may_skip(source)):
        return source, parts
    intact = Intact(source, names, is_decoded=False)
    return intact, tuple(_Part(intact, *parts[: number + 1]) for number in range(len(parts)))


def _may_skip(source: Source) -> bool:
    return any(getattr(leaf, "skip_damaged", 0) for leaf in source.leaves())


class Intact(Chosen):
    """With `is_decoded`, the parent decodes the features itself. Otherwise only those that are bytes are looked at."""

    method = "skip_damaged"

    def __init__(self, parent: Source, names: Sequence[str], is_decoded: bool) -> None:
        super().__init__(parent)
        self._names, self._is_decoded, self._is_preview = list(names), is_decoded, False

    @lazy
    def _found(self) -> tuple[np.ndarray, list[_Fault]]:
        parent, ids, faults = self.parent, _NONE, list[_Fault]()
        with kept_generators() if parent.has_maps else contextlib.nullcontext():
            parent.check_names(self._names)
            for name in self._names if len(parent) else ():
                if self._is_decoded or parent.features[name].dtype == "bytes":
                    more, others = _faults(parent, _scan(parent, name)) if self._is_preview else _broken(parent, name)
                    ids, faults = np.union1d(ids, more), faults + others
        return ids, faults

    @lazy
    def damaged(self) -> list[str]:
        """What no earlier step has reported. A record counts once, however many of its images are broken."""
        counts, seen, messages = collections.Counter[Any](), set[Any](), []
        for step in reversed([source for source in self.lineage() if isinstance(source, Intact)]):
            for origin, record, message in step._found[1]:
                if (origin, record) not in seen:
                    seen.add((origin, record))
                    counts[origin] += 1
                    _check(origin, counts[origin], message)
                    messages += [message] * (step is self)
        if messages:
            warnings.warn(f"left out {len(messages)} damaged record(s); the first: {messages[0]}", stacklevel=2)
        return messages

    def _choose(self) -> Iterator[np.ndarray]:
        _ = self.damaged
        for ids in runs(len(self.parent)):
            yield ids[~np.isin(ids, self._found[0])]

    @lazy
    def fingerprint(self) -> str:
        return self.parent.fingerprint if len(self) == len(self.parent) else super().fingerprint

    def lengths_of(self, name: str, ids: np.ndarray) -> np.ndarray:
        """The parent cannot measure images of which some are broken."""
        if not (self._is_decoded and name in self._names and len(self) < len(self.parent)):
            return super().lengths_of(name, ids)
        clips = self._clips(name) if self.features[name].shape[:-3] == (None,) else None
        return Chosen.lengths_of(clips, name, ids) if isinstance(clips, Intact) else self.measured(name)[ids]

    def _clips(self, name: str) -> Source | None:
        if name not in self._as_files:
            self._as_files[name] = with_files(self, name)
        return self._as_files[name]

    @lazy
    def _as_files(self) -> dict[str, Source | None]:
        return {}

    def preview(self, count: int) -> Source:
        """Only the first records are looked at, unless all have been."""
        needed = count
        while "layout" not in vars(self):
            first = Slice(self.parent.preview(needed), slice(needed))
            start = self.remade(parents=(first,), _is_preview=True)
            if len(start) >= count or len(first) < needed:
                return start
            needed = 2 * needed + 1
        return self


class _Part(Derived):
    """Its parents are an `Intact` over a mix, and the mix's parts up to the one whose layout it gives."""

    @lazy
    def layout(self) -> Layout:
        *before, part = self.parents[1:]
        kept = self.parent.parent_ids(slice(None))  # type: ignore[attr-defined]
        return part.layout.with_counts(np.diff(kept.searchsorted(part.layout.firsts + sum(map(len, before)))))


def _check(origin: Any, count: int, message: str) -> None:
    origin.check_more_damage(count, CorruptRecordError(message))


def _broken(source: Source, name: str) -> tuple[np.ndarray, list[_Fault]]:
    """The records that come from stored ones with a broken image in this feature, and the faults of those."""
    if not (len(source) and _may_skip(source)):
        return _NONE, []
    if not source.method:
        files = [(leaf.files, getattr(leaf, "skip_damaged", 0)) for leaf in source.leaves()]
        path = cache.entry("images", _SCAN_VERSION, files, source.fingerprint, len(source), name, source.features[name])
        return _faults(source, cache.arrays(path, lambda: (_scan(source, name), {})).note)
    if isinstance(source, Concatenated):
        found, firsts = [_broken(part, name) for part in source.parents], offsets_of(list(map(len, source.parents)))
        ids = np.concatenate([own + first for (own, _), first in zip(found, firsts)])
        return ids, [fault for _, faults in found for fault in faults]
    is_made = isinstance(source, Merging) and not source.keeps(name)
    old = _picked_from(source, name) if is_made else name_before(source, name)
    parent = next((parent for parent in source.parents if old in parent.features), None)
    if old is None or parent is None or not isinstance(source, Derived):
        return _faults(source, _scan(source, name))
    ids, faults = _broken(parent, old)
    own = [run[np.isin(source.parent_ids(run), ids)] for run in runs(len(source))] if len(ids) else []
    return np.concatenate([_NONE, *own]), faults


def _picked_from(source: Source, name: str) -> str | None:
    """The feature among whose files a map chooses, as its first result shows. It may choose others in each pass."""
    parent = source.parents[0]
    for ids in source.growing_blocks():
        if picked := set(_files(source.answer(Ask(ids, ids, [name], resizes=True))[name])):
            stored = [old for old, feature in parent.features.items() if feature.dtype == "bytes"]
            columns = parent.answer(Ask(ids, ids, stored, resizes=True)) if stored else {}
            return next((old for old in stored if picked <= set(_files(columns[old]))), None)
    return None


def _files(column: Column) -> Iterator[bytes]:
    rows = column.rows()
    waiting = [row for number, row in enumerate(rows) if column.present is None or column.present[number]]
    while waiting:
        if isinstance(value := waiting.pop(), bytes | bytearray | memoryview):
            yield bytes(value)
        elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OS"):
            waiting.extend(value)


def _faults(source: Source, found: list[Any]) -> tuple[np.ndarray, list[_Fault]]:
    ids = np.array([record for record, _ in found], np.int64)
    origins = [next(source.origins(ids[number : number + 1])) for number in range(len(ids))]
    return ids, [_Fault(origin, int(own[0]), message) for (origin, own), (_, message) in zip(origins, found)]


def _scan(source: Source, name: str) -> list[tuple[int, str]]:
    """The number of each record with a broken image, and the message. It raises once there are too many."""
    from ..columns.codecs import images  # Its libraries are an extra.

    reader = with_files(source, name) or source

    def look(ids: np.ndarray) -> list[tuple[int, str]]:
        try:
            column = reader.answer(Ask(ids, ids, [name], resizes=True))[name]
            with reader.placing_rows(ids):
                for file in _files(column) if reader.features[name].dtype == "bytes" else ():
                    images.check(file, name)
        except (CorruptRecordError, SchemaError) as error:
            if len(ids) > 1:
                return [fault for half in np.array_split(ids, 2) for fault in look(half)]
            if isinstance(error, CorruptRecordError):  # A misfit is no damage, and raises when it is read.
                return [(int(ids[0]), str(error))]
        return []

    blocks = (part for ids in source.blocks(f"Checking {name!r}") for part in np.array_split(ids, -(-len(ids) // 32)))
    threads, found, counts = 0 if source.has_maps else usable_cores(), [], collections.Counter[Any]()
    with contextlib.closing(map_ahead(look, blocks, lambda: (threads, 2 * threads, False))) as results:
        for more in results:
            found += more
            for origin, _, message in _faults(source, more)[1]:
                counts[origin] += 1
                _check(origin, counts[origin], message)
    return found
