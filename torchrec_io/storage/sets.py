"""Noticing that a set of shards is incomplete or doubled, or that one of them has lost its content."""

from __future__ import annotations

import collections
import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..errors import CorruptRecordError, Place
from .compression import is_compressed
from .datafile import DataFile

_NUMBERED = re.compile(r"(.*(?<!\d))(\d{1,6})-of-(\d{1,6})(?!\d)(.*)", re.DOTALL)
# What may differ within a set: the hash that Hugging Face gives each shard, and optional extensions.
_INCIDENTAL = re.compile(r"^-[\da-f]{16}\b|\.(?:tfrecords?|gz|gzip|zlib|zz|deflate)\b")
_PEERS_LOOKED_AT = 3


class _Shard(NamedTuple):
    file: DataFile
    stem: str
    digits: str
    total: str
    suffix: str

    @property
    def number(self) -> int:
        return int(self.digits)


class Found(NamedTuple):
    """What one spelling gave. `pattern` is that of the files' names, unless each one was named."""

    files: list[DataFile]
    spelled: str
    pattern: str | None = None


def check_sets(entries: Sequence[Found]) -> None:
    """Raise unless each glob or directory has every shard once whose name it would match, and none is emptied."""
    every = [file for entry in entries for file in entry.files]
    all_by_name = _by_name(every) if any(entry.pattern for entry in entries) else {}
    for files, spelled, pattern in entries:
        for name, own in (all_by_name if len(entries) == 1 else _by_name(files)).items() if pattern else ():
            # Other entries of a list may hold the rest of a set.
            for shards in _sets(all_by_name[name] if _is_one_set(all_by_name[name]) else own):
                # One `top-10-of-50.csv` is no shard.
                if any(s.digits[0] == "0" or len(s.total) > 4 for s in shards) or len(_totals(shards)) < len(shards):
                    _refuse_doubled(shards, spelled)
                    _refuse_gaps(shards, spelled, str(pattern))
    _refuse_emptied(every)


def _by_name(files: Sequence[DataFile]) -> dict[tuple[str, str], list[_Shard]]:
    by_name = collections.defaultdict(list)
    for file in files:
        if "-of-" in file.path and (found := _NUMBERED.fullmatch(file.name)):
            by_name[found[1], _INCIDENTAL.sub("", found[4])].append(_Shard(file, *found.groups()))
    return by_name


def refuse_missing(spelled: str, total: int, missing: Sequence[str]) -> None:
    if missing:
        raise FileNotFoundError(
            f"{spelled!r} lacks {len(missing)} of its {total} shards: {missing[:3]}; fetch or write them again, or "
            "give a list of the files to read only those"
        )


def _totals(shards: Iterable[_Shard]) -> set[int]:
    return {int(shard.total) for shard in shards}


def _is_one_set(shards: list[_Shard]) -> bool:
    return len(_totals(shards)) == 1 and len({shard.number for shard in shards}) == len(shards)


def _sets(shards: list[_Shard]) -> Iterable[list[_Shard]]:
    """Shards of one name are one set that may be spread over folders, or else a set in each folder."""
    by_folder = collections.defaultdict(list)
    for shard in shards:
        by_folder[shard.file.folder].append(shard)
    return [shards] if _is_one_set(shards) else by_folder.values()


def _refuse_doubled(shards: list[_Shard], spelled: str) -> None:
    if not _is_one_set(shards):
        first, *others = sorted(shards, key=lambda shard: shard.number)
        other = max(others, key=lambda shard: (shard.total, shard.suffix) != (first.total, first.suffix))
        raise ValueError(
            f"{spelled!r} has two sets of shards of one name, so records would be read twice: {first.file.path!r} and "
            f"{other.file.name!r}. Delete the stale set, or name one, as in '{first.stem}*-of-{first.total}"
            f"{first.suffix}', or give a list of the files to read both"
        )


def _refuse_gaps(shards: list[_Shard], spelled: str, pattern: str) -> None:
    numbers, some = {shard.number for shard in shards}, min(shards, key=lambda shard: len(shard.digits))
    total = int(some.total)

    def name(number: int) -> str:
        return f"{some.stem}{number:0{len(some.digits)}d}-of-{some.total}{some.suffix}"

    def missing(first: int) -> list[str]:
        return fnmatch.filter((name(n) for n in range(first, first + total) if n not in numbers), pattern)

    if max(numbers) > total or not (missing(0) or missing(1)):
        return
    from_one = 0 not in numbers and (total in numbers or bool(some.file.sibling_if_any(name(total))))
    refuse_missing(spelled, total, [f"{some.file.folder[0]}/{n}" for n in missing(from_one)])


def _refuse_emptied(files: Sequence[DataFile]) -> None:
    """Even a stream with no records has some bytes, so an empty file among compressed ones has lost its own."""
    if all(file.size for file in files):
        return
    peers = collections.defaultdict(list)
    for file in files:
        for family in _families(file) if file.size else ():
            peers[family].append(file)
    plain = set()
    for file in (file for file in files if not file.size):
        family = next(filter(peers.__contains__, _families(file)), ())
        if family and family not in plain and all(map(is_compressed, peers[family][:_PEERS_LOOKED_AT])):
            cause = (
                f"the file is empty, but those like it are compressed ({peers[family][0].name!r}), and a "
                "compressed file is never empty; fetch or write it again, or give a list of the other files"
            )
            raise CorruptRecordError(cause, Place(file.path))
        plain.add(family)


def _families(file: DataFile) -> Iterator[tuple[str, ...]]:
    """What the files that were written with it have in common, the surest first. A marker such as `DONE` has none."""
    name = re.sub(r"\d+", "0", file.name)
    yield *file.folder, name
    yield (os.path.splitext(name)[1] or str("0" in name),)
