"""From the spellings of `files` to shards, each known to belong where its name says."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from ..._support.threads import REQUESTS, in_threads
from ...errors import CorruptRecordError, Place, SchemaError
from ...storage.datafile import DataFile
from ...storage.paths import Files, find_files
from ...storage.remote import shown
from ...storage.sides import NOT_RECORDS
from .header import Header, is_data, read_header
from .schema import NUMBERS

NOT_MINDRECORD = (*NOT_RECORDS, "*.db-journal", "*.jsonl")


class Shard(NamedTuple):
    file: DataFile
    header: Header


def find_shards(files: Files, storage_options: Any = None, cast: Collection[str] = ()) -> list[Shard]:
    """A path, glob or directory gives whole sets, each once. A path in a list gives that shard alone.

    All must have the same fields, except that those in `cast` may hold numbers of any type.
    """
    listed = isinstance(files, Iterable) and not isinstance(files, str | bytes) and not hasattr(files, "read")
    entries: Any = [files] if not listed else sorted(files) if isinstance(files, set | frozenset) else files
    shards: list[Shard] = []
    for entry in entries:
        matched = find_files([entry], NOT_MINDRECORD, storage_options, is_data)
        found, spelled = in_threads(_opened, matched, REQUESTS * matched[0].is_remote), shown(os.fspath(entry))
        alone = listed and [os.path.basename(file.path) for file in matched] == [os.path.basename(spelled)]
        shards += found if alone else _whole_sets(found, spelled)
    if not shards:
        raise FileNotFoundError("the list of files is empty")
    for shard in shards:
        _check_same_fields(shard, shards[0], cast)
    return shards


def _opened(file: DataFile) -> Shard:
    return Shard(file, read_header(file))


def _whole_sets(found: list[Shard], spelled: str) -> list[Shard]:
    sets: dict[Any, dict[int, Shard]] = {}
    for shard in found:
        path, names = shard.file.path, shard.header.addresses
        if len(names) > 1 and shard.file.name != names[shard.header.shard]:
            cause = (
                f"this file was written as {names[shard.header.shard]!r}, one of {len(names)} shards, and has been "
                "renamed or copied. Give it that name again, or put its path in a list to read it alone"
            )
            raise CorruptRecordError(cause, Place(path))
        sets.setdefault(path if len(names) == 1 else (os.path.dirname(path), names), {})[shard.header.shard] = shard
    shards = []
    for members in sets.values():
        first = next(iter(members.values()))
        others = [number for number in range(len(first.header.addresses)) if number not in members]
        siblings = iter(in_threads(functools.partial(_sibling, first), others, REQUESTS * first.file.is_remote))
        whole = [members.get(number) or next(siblings) for number in range(len(first.header.addresses))]
        for number, shard in enumerate(whole):
            if replace(shard.header, groups=()) != replace(first.header, shard=number, groups=()):
                cause = f"this is not shard {number} of the set of {first.file.name!r}: their headers disagree"
                raise CorruptRecordError(cause, Place(shard.file.path))
        if 1 < len(members) < len(whole):
            raise ValueError(
                f"{spelled!r} matches {len(members)} of the {len(whole)} shards of a set. Give one shard's path to "
                "read the whole set, or a list of paths to read those shards alone"
            )
        shards += whole
    return shards


def _sibling(shard: Shard, number: int) -> Shard:
    names = shard.header.addresses
    try:
        file = shard.file.sibling(names[number])
    except FileNotFoundError:
        cause = (
            f"the shard {names[number]!r} is missing: it is one of {len(names)} that belong with {shard.file.path!r}"
        )
        raise FileNotFoundError(cause) from None
    return _opened(file)


def _check_same_fields(shard: Shard, first: Shard, cast: Collection[str]) -> None:
    ours, theirs = shard.header.schema, first.header.schema
    for name in sorted(ours.keys() | theirs.keys()) if ours != theirs else ():
        are_numbers = all(name in schema and schema[name].type in NUMBERS for schema in (ours, theirs))
        if ours.get(name) != theirs.get(name) and not (are_numbers and name in cast):
            here, there = (schema[name].feature if name in schema else "absent" for schema in (ours, theirs))
            way = "give it a Feature that holds both, or " * are_numbers
            cause = f"is {here} here but {there} in {first.file.path!r}; {way}open sets that differ one by one"
            raise SchemaError(cause, Place(shard.file.path), name)
