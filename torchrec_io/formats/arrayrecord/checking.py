"""Finding all the damage in a file."""

from __future__ import annotations

from ...errors import CorruptRecordError, Place, RecordError, RowError
from ...storage.paths import DataFile
from .opening import offset_of, open_whole
from .reader import piece_size


def check_groups(file: DataFile) -> tuple[int, list[RecordError]]:
    """The number of intact records, and an error for each damaged group, or for a damaged index."""
    try:
        records, group, _ = open_whole(file)
    except CorruptRecordError as error:
        return 0, [error]
    intact, faults, first = records.count, list[RecordError](), 0
    size = piece_size(file, records.count, group)
    while first < records.count:
        try:  # A group is checked as a whole, so its first record stands for it.
            records.read(list(range(first, min(first + size, records.count), group)))
            first += size
        except RowError as error:
            first += error.row * group
            faults.append(error.at(Place(file.path, first, offset_of(file, first))))
            intact, first = intact - min(group, records.count - first), first + group
    return intact, faults
