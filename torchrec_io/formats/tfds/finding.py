"""The files of a TFDS directory, and what to do about those that are not there."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..._support.threads import LOOKUPS, in_threads
from ...storage.paths import DataFile, find_files, is_url
from ...storage.remote import RemoteFile
from ...storage.stores import locate
from .splits import Shard, choose, file_formats, read_splits

_MOST_RUNS = 8


def find_info(folder: str, storage_options: Any) -> DataFile:
    folder, rest = locate(folder, storage_options or {}).split() if is_url(folder) else (folder, "")
    try:
        return find_files(posixpath.join(folder, "dataset_info.json") + rest, (), storage_options)[0]
    except FileNotFoundError as error:
        patterns = [f"{glob.escape(folder)}/{levels}/dataset_info.json" for levels in ("*", "*/*")]
        below = [path for pattern in patterns for path in glob.glob(pattern)]
        hint = f", here {sorted(map(os.path.dirname, below))[:5]}" if below else ", such as 'mnist/3.0.1'"
        raise FileNotFoundError(f"{error}; give the directory of one version of a dataset{hint}") from None


def find_shards(info: DataFile, content: Any, split: str) -> tuple[str, list[Shard], list[DataFile]]:
    """The first format in which the split's files are there, its shards, and their files."""
    errors = []
    for stored in file_formats(content, info):
        splits = read_splits(content, info, stored)
        chosen = choose(splits, split)
        try:
            return stored, chosen, shard_files(info, chosen, splits)
        except FileNotFoundError as error:
            errors.append(error)
    raise errors[0]


def shard_files(info: DataFile, chosen: Sequence[Shard], splits: Mapping[str, Sequence[Shard]]) -> list[DataFile]:
    """The file of each chosen shard."""
    files = _look_for(info, chosen)
    for shard in (shard for shard, file in zip(chosen, files) if not file):
        split = next(name for name, shards in splits.items() if any(own.name == shard.name for own in shards))
        raise FileNotFoundError(_why_missing(info, split, splits[split]))
    return list(filter(None, files))


def _look_for(info: DataFile, shards: Sequence[Shard]) -> list[DataFile | None]:
    return in_threads(info.sibling_if_any, [shard.name for shard in shards], LOOKUPS * info.is_remote)


def _why_missing(info: DataFile, split: str, shards: Sequence[Shard]) -> str:
    there = list(map(bool, _look_for(info, shards)))
    missing = [shard.name for shard, found in zip(shards, there) if not found]
    cause = (
        f"{os.path.dirname(info.path)!r} has {sum(there)} of the {len(shards)} shards that dataset_info.json lists for "
        f"the split {split!r}, and lacks {missing[:3]}"
    )
    if any(there):
        runs = [list(run) for found, run in itertools.groupby(range(len(there)), there.__getitem__) if found]
        usable = "+".join(f"{split}[{run[0] or ''}:{run[-1] + 1}shard]" for run in runs[:_MOST_RUNS])
        return f"{cause}; fetch the others, or pass split={usable!r} to read shards that are there"
    if others := _named_like(info, missing[0]):
        reader = "ArrayRecordDataset" if "array_record" in missing[0] else "TFRecordDataset"
        return (
            f"{cause}, but has {len(others)} file(s) such as {others[0].name!r}; get the dataset_info.json that was "
            f"written with those, or give a list of them to {reader}, which needs none"
        )
    return f"{cause}; fetch them, or choose another split"


def _named_like(info: DataFile, name: str) -> list[DataFile]:
    """The files whose names differ from a shard's only from its number on."""
    pattern = glob.escape(re.sub(r"\d+(-of-\d+\D*)?$", "", name)) + "*"
    with contextlib.suppress(OSError, ValueError):
        if isinstance(info, RemoteFile):
            place = info.location.moved(f"{info.location.split()[0].rpartition('/')[0]}/{pattern}")
            return find_files(place.url, storage_options=place.options, whole=False)
        return find_files(os.path.join(glob.escape(os.path.dirname(info.path)), pattern), whole=False)
    return []
