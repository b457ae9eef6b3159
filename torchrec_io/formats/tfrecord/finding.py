"""Which files of a directory or a glob are TFRecord data."""

from __future__ import annotations

import re
from typing import Any

from ...errors import RowError
from ...storage.paths import DataFile, Files, find_files
from ...storage.sides import NOT_RECORDS
from .framing import HEADER, first_bytes, starts_a_record
from .locate import keys_in

_RECORDS_NAME = re.compile(r"\.(tfrecords?|tfrec|tfr|records?)(-\d+-of-\d+)?(\.gz)?$")
_LARGEST_SCHEMA = 16 << 20


def find_tfrecords(files: Files, storage_options: Any) -> list[DataFile]:
    return find_files(files, (*NOT_RECORDS, "*.array_record*"), storage_options, is_data)


def is_data(file: DataFile) -> bool:
    """Whether a file with the name of a side file holds records, even damaged ones."""
    if _RECORDS_NAME.search(file.name):
        return True
    if not starts_a_record(start := first_bytes(file, HEADER)):
        return False
    size = int.from_bytes(start[:8], "little")
    if not file.name.endswith((".pb", ".spec")) or size > _LARGEST_SCHEMA:
        return True
    try:  # TF-Agents, Scio and TFX frame their schemas and statistics as records too.
        return bool(keys_in(memoryview(first_bytes(file, HEADER + size))[HEADER:], 0))
    except RowError:
        return False
