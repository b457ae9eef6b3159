"""The splits in `dataset_info.json`, and the shards and records that a split such as `train[:10%]+test` means."""

from __future__ import annotations

import itertools
import re
from typing import Any, NamedTuple

from ...errors import Place, RecordError
from ...storage.paths import DataFile
from .metadata import field, integer, understanding

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_FORMATS = {"parquet": "Parquet", "riegeli": "Riegeli"}
_BOUND = r"(-?\d[\d_]{0,24}(?:\.\d*)?)(%|shard)?"
_SPLIT = re.compile(rf"([\w-]+)(?:\[(?:(?:{_BOUND})?:(?:{_BOUND})?|(-?\d{{1,9}})shard)\])?")


class Shard(NamedTuple):
    """A file, the records that it should have, and those of them that are wanted."""

    name: str
    records: int
    start: int
    stop: int


def file_formats(info: Any, file: DataFile) -> list[str]:
    """Those that the dataset is stored in and that can be read, the fastest first."""
    with understanding(file):
        stored = field(info, "file_format") or "tfrecord"
        known = [stored, *field(info, "alternative_file_formats", ())]
        if found := [name for name in ("tfrecord", "array_record") if name in known]:
            return found
        cause = f"the dataset is stored as {_FORMATS.get(stored, 'another format')} ({stored!r})"
    raise RecordError(f"{cause}; only file_format='tfrecord' and 'array_record' can be read", Place(file.path))


def read_splits(info: Any, file: DataFile, stored: str | None = None) -> dict[str, list[Shard]]:
    stored = stored or file_formats(info, file)[0]
    with understanding(file):
        return {str(split["name"]): _shards(info["name"], split, stored) for split in field(info, "splits", ())}


def _shards(dataset: str, split: Any, stored: str) -> list[Shard]:
    lengths = field(split, "shard_lengths", [])
    if not isinstance(lengths, list) or (not lengths and integer(field(split, "num_shards", 0))):
        raise ValueError(f"split {split['name']!r} does not list its shardLengths; TFRecordDataset needs none")
    digits, shards = max(5, len(str(len(lengths)))), []
    for number, count in enumerate(map(integer, lengths)):
        index, total = f"{number:0{digits}d}", f"{len(lengths):0{digits}d}"
        words = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": stored}
        words.update(SHARD_INDEX=index, NUM_SHARDS=total, SHARD_X_OF_Y=f"{index}-of-{total}")
        parts = re.split(r"\{(\w+)\}", field(split, "filepath_template") or _TEMPLATE)
        name = "".join(words[part] if i % 2 else part for i, part in enumerate(parts))
        if not {"", ".."}.isdisjoint(name.split("/")) or re.search(r"[\\?#\0]|::", name):
            raise ValueError(f"{name!r} is not the name of a file in the dataset's directory")
        if count < 0:
            raise ValueError(f"a shard has {count} records")
        shards.append(Shard(name, count, 0, count))
    return shards


def choose(splits: dict[str, list[Shard]], spelled: str) -> list[Shard]:
    """The shards that have records of a split, in order."""
    if not isinstance(spelled, str):
        raise TypeError(f"split must be a string such as 'train', 'train[:10%]' or 'train+test', not {spelled!r}")
    chosen = []
    for part in "".join(spelled.split()).split("+"):
        if not (match := _SPLIT.fullmatch(part)):
            raise ValueError(f"split {part!r} is not like 'train', 'train[:10%]', 'train[5:-5]' or 'train[:2shard]'")
        if part == "all":
            chosen += [shard for shards in splits.values() for shard in shards if shard.records]
            continue
        if match[1] not in splits:
            raise ValueError(f"the dataset has no split {match[1]!r}; its splits are {list(splits)}")
        firsts = [0, *itertools.accumulate(shard.records for shard in splits[match[1]])]
        start, stop = _bounds(match, firsts)
        for shard, first in zip(splits[match[1]], firsts):
            piece = shard._replace(start=max(start - first, 0), stop=min(stop - first, shard.records))
            chosen += [piece] * (piece.start < piece.stop)
    return chosen


def _bounds(match: re.Match[str], firsts: list[int]) -> tuple[int, int]:
    _, low, low_unit, high, high_unit, shard = match.groups()
    total, unit = firsts[-1], "shard" if shard else low_unit or high_unit
    if high_unit not in (None, unit) or (unit != "%" and "." in f"{low}{high}"):
        raise ValueError(f"the bounds of split {match[0]!r} must be whole numbers or percentages, in one unit")
    if shard:
        low, high = shard, str(int(shard) + 1) if int(shard) != -1 else None
    most = len(firsts) - 1 if unit == "shard" else total

    def place(bound: str | None, default: int) -> int:
        if bound is None:
            return default
        at = round(float(bound) * total / 100) if unit == "%" else int(bound)
        if abs(at) > most:
            raise ValueError(f"split {match[0]!r} reaches past the {total} records in its {len(firsts) - 1} shards")
        at += most * (at < 0)
        return firsts[at] if unit == "shard" else at

    return place(low, 0), place(high, total)
