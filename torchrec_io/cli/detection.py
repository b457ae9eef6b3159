"""Finding the format of files from their first bytes and their names."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import CorruptRecordError, Place
from ..formats.arrayrecord import chunks
from ..formats.mindrecord import header
from ..formats.tfrecord import finding, framing
from ..storage.paths import DataFile, find_files
from ..storage.sides import NOT_DATA

_NOT_DATA = (*NOT_DATA, "*.db", "*.scp", "*.spec")
_LOOKED_AT = 8
_START = 4096
_NAMES = {
    "csv": r"\.[ct]sv(\.gz)?$",
    "libsvm": r"\.(libsvm|svm|svmlight)(\.gz)?$",
    "kaldi": r"\.ark(\.gz)?$",
    "": r"\.(txt|jsonl|log)(\.gz)?$",
    "mindrecord": r"mindrecord",
    "arrayrecord": r"array_?record",
    "tfrecord": r"tfrec|\.tfr\b|\.records?\b|tfevents",
}
_STARTS = {
    "mindrecord": header.START,
    "arrayrecord": re.escape(chunks.SIGNATURE),
    "tar": rb".{257}ustar[ \0]",
    "kaldi": rb"[!-~]+ (\0B| ?\[\s)",
    "libsvm": rb"(#[^\n]*\n)*[-+\d.,eE]+([ \t]+(qid|\d+):[-+\d.eE]+)+\s",
}
_DOWNLOADS = {
    "cifar10": r"cifar-10-(python|binary|batches).*|data_batch_\d(\.bin)?",
    "cifar100": r"cifar-100-(python|binary).*",
    "mnist": r".*images.idx3-ubyte(\.gz)?",
}


def detect(spellings: Sequence[str], storage_options: Mapping[str, Any]) -> str:
    """Where a folder holds several kinds, the records win over the text beside them."""
    folder = spellings[0].rstrip("/") if len(spellings) == 1 else None
    try:
        files = find_files(spellings, _NOT_DATA, storage_options, _is_data)
    except (FileNotFoundError, ValueError):  # Not every server lists its folders, and TFDS knows its own shards.
        if folder and _is_tfds(folder, storage_options):
            return "tfds"
        raise
    if folder and os.path.basename(folder) != files[0].name and _is_tfds(folder, storage_options):
        return "tfds"
    files = [file for file in files if file.size] or files
    # TFDS may keep the same records in two formats, and then TFRecord wins however few its files are.
    parts = [[file for file in files if (".array_record" in file.name) == named] for named in (False, True)]
    found = {_format_of(file): file for part in parts for file in part[:: max(len(part) // _LOOKED_AT, 1)]}
    kinds = found.keys() & {"tfrecord", "mindrecord"} or found.keys() & {"arrayrecord"}
    if "tar" in found and not kinds:
        raise CorruptRecordError("this is a tar archive; unpack it first", Place(found["tar"].path))
    kinds = kinds or ({"tfrecord"} if "unknown" in found else set(found))  # That reader says what else a file is.
    if len(kinds) > 1:
        raise ValueError(f"the files are of several formats ({', '.join(sorted(kinds))}); name the files of one")
    return kinds.pop()


def detect_download(path: str) -> str | None:
    """The formats that only `convert` takes, by the names that they are published under."""
    inside = [name for name in os.listdir(path) if not name.startswith(".")] if os.path.isdir(path) else []
    for name in os.path.basename(os.path.abspath(path)), *inside:
        for kind, pattern in _DOWNLOADS.items():
            if re.fullmatch(pattern, name):
                return kind
    return "images" if inside and all(os.path.isdir(os.path.join(path, name)) for name in inside) else None


def _is_tfds(folder: str, storage_options: Mapping[str, Any]) -> bool:
    if re.search(r"[*?[]", folder):
        return False
    try:
        return bool(find_files([f"{folder}/dataset_info.json", f"{folder}/features.json"], (), storage_options))
    except OSError:
        return False


def _is_data(file: DataFile) -> bool:
    return finding.is_data(file) or header.is_data(file) or chunks.is_arrayrecord(file)


def _format_of(file: DataFile) -> str:
    start = framing.first_bytes(file, _START)
    if framing.starts_a_record(start):
        return "tfrecord"
    named = next((kind for kind, pattern in _NAMES.items() if re.search(pattern, file.name.lower())), None)
    started = next((kind for kind, pattern in _STARTS.items() if re.match(pattern, start, re.DOTALL)), None)
    if kind := (started if started in ("mindrecord", "arrayrecord") else named or started):
        return kind
    # Records with a damaged start must not pass for text, and their lengths always hold zero bytes.
    is_text = start and b"\0" not in start and not start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml"))
    return "text" if is_text or named == "" else "unknown"
