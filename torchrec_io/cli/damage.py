"""`verify` and `salvage`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import click
import numpy as np

from .._support.machine import usable_cores
from .._support.progress import progress_bar
from .._support.threads import Background
from ..errors import CorruptRecordError, Place, RecordError
from ..explore.overview import files_of
from ..explore.tables import counted
from ..formats.arrayrecord.checking import check_groups
from ..formats.arrayrecord.source import ArrayRecordSource
from ..formats.files import FileSource
from ..formats.tfrecord import framing
from ..formats.tfrecord.output import would_replace
from ..formats.tfrecord.writer import TFRecordWriter
from ..sources.base import Source
from ..storage.compression import open_plain
from ..storage.paths import DataFile, find_files
from .converting import Target
from .inputs import Input
from .output import near, say, write_json


@dataclass
class Findings:
    """Intact records, and each fault with the bytes that it costs if they are known."""

    intact: int = 0
    faults: list[tuple[RecordError, int | None]] = field(default_factory=list)

    def add(self, other: Findings) -> None:
        self.intact += other.intact
        self.faults += other.faults

    def as_json(self) -> dict[str, Any]:
        keys = "path", "record", "line", "offset", "feature", "cause"
        damage = [{**{key: getattr(error, key) for key in keys}, "bytes": size} for error, size in self.faults]
        return {"intact_records": self.intact, "damage": damage}

    def lines(self) -> Iterator[str]:
        for error, size in self.faults:
            place = Place(near(error.path), error.record, error.offset, error.line) if error.path else None
            yield f"{RecordError(error.cause, place, error.feature)}{f' ({size:,} bytes)' if size else ''}"


def verify(given: Input, as_json: bool) -> None:
    if "skip_damaged" in given.options:
        raise click.UsageError("verify reports all damage, so it takes no skip_damaged")
    found, files, kind = Findings(), [], given.kind
    try:
        source = given.complete().open()
        files = list(dict.fromkeys(files_of(source)))
        if isinstance(source.leaves()[0], ArrayRecordSource):
            found = _check_groups(files)
        elif kind in ("tfrecord", "tfds"):
            found = _check_frames(files)
        if kind == "kaldi":
            found.intact = len(source)
        elif kind not in ("tfrecord", "arrayrecord") and not found.faults:
            found = _check_records(source)
        found.faults += [(RecordError(problem), None) for problem in given.incomplete.values()]
    except RecordError as error:
        found.faults.append((error, None))
    if as_json:
        write_json([{"format": kind, "ok": not found.faults, "files": len(files), **found.as_json()}])
    else:
        outcome = f"Damage in {counted(len(found.faults), 'place')}" if found.faults else "No damage"
        scope = f" in {counted(len(files), f'{kind} file')}" * bool(files)
        say(*found.lines(), f"{outcome}; {counted(found.intact, 'intact record')}{scope}")
    sys.exit(bool(found.faults))


def _check_frames(files: Sequence[DataFile]) -> Findings:
    """Check both CRCs of every record of TFRecord files, several files at a time. It needs no index or cache."""
    background, total = Background(min(usable_cores(), 16)), Findings()

    def check(file: DataFile) -> Findings:
        found = Findings()
        for _ in _intact_chunks(file, found, progress):
            if background.stopped:
                break
        return found

    with progress_bar("Verifying", sum(file.size for file in files), "B") as progress, background:
        for job in [background.submit(check, file) for file in files]:
            total.add(job.result())
    return total


def _check_groups(files: Sequence[DataFile]) -> Findings:
    """Check the hashes of every group of ArrayRecord files. The package spreads that over the cores."""
    found = Findings()
    with progress_bar("Verifying", sum(file.size for file in files), "B") as progress:
        for file in files:
            intact, faults = check_groups(file)
            found.add(Findings(intact, [(error, None) for error in faults]))
            progress.update(file.size)
    return found


def _check_records(source: Source) -> Findings:
    """Decode every record. Where a fault stops the indexing, each file is checked on its own."""
    found = Findings()
    try:
        _ = len(source), source.features
    except RecordError as error:
        for file in source.files if isinstance(source, FileSource) and source.files[1:] else ():
            found.add(_check_records(source.remade(files=[file])))
        found.faults = found.faults or [(error, None)]
        return found

    def check(ids: np.ndarray) -> None:
        try:
            source.read(ids)
            found.intact += len(ids)
        except RecordError as error:
            if len(ids) == 1:
                found.faults.append((error, None))
            for half in np.array_split(ids, 2) if len(ids) > 1 else ():
                check(half)

    for ids in source.blocks("Verifying"):
        check(ids)
    return found


def salvage(spelled: str, storage_options: dict[str, Any], target: Target, as_json: bool) -> None:
    """Copy the payload of every intact record, byte for byte."""
    file, *others = find_files(spelled, storage_options=storage_options)
    if others:
        raise ValueError(f"salvage takes one file, and {1 + len(others)} match")
    if would_replace(target.path, file.path):
        cause = f"salvage keeps the damaged file, but writing {target.path!r} would replace {near(file.path)!r}"
        raise ValueError(f"{cause}; choose another name")
    found = Findings()
    with (
        TFRecordWriter(target.path, compression=target.compression, overwrite=target.overwrite) as writer,
        progress_bar("Salvaging", file.size, "B") as progress,
    ):
        for chunk in _intact_chunks(file, found, progress):
            writer.write_batch(chunk.payloads.objects().tolist())
        if found.faults and not found.intact:
            raise CorruptRecordError(f"no record is intact, so nothing was written: {next(found.lines())}")
    if as_json:
        write_json([{"path": os.path.abspath(writer.path), **found.as_json()}])
    else:
        lost = f"left out {counted(len(found.faults), 'damaged place')}" if found.faults else "nothing was lost"
        say(*found.lines(), f"Wrote {counted(found.intact, 'intact record')} to {near(writer.path)}; {lost}")


def _intact_chunks(file: DataFile, found: Findings, progress: Any) -> Iterator[framing.Chunk]:
    shown = 0
    try:
        compression = framing.detect_compression(file)
        with open_plain(file, compression, whole=True) as stream:
            for part in framing.scan(stream, file.path, check_payloads=True):
                if isinstance(part, framing.Damage):
                    if part.size is None:
                        part.error.cause += "; nothing after this can be read"
                    found.faults.append(part)
                    continue
                found.intact += len(part.offsets)
                yield part
                if not compression:
                    progress.update(part.end - shown)
                    shown = part.end
    except CorruptRecordError as error:
        found.faults.append((error, None))
    progress.update(file.size - shown)
