"""A dataset as text and as HTML: its files, its steps, its schema and its first records."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..columns.column import side_name
from ..plan.plan import Settings
from ..sources.base import Source
from .overview import Overview, overview
from .pictures import thumbnails
from .sounds import player
from .tables import byte_size, clipped, counted, faint, html_page, lines, text_page, unbroken
from .values import short, type_of

RECORDS = 3
_MOST_FEATURES = 100
_MOST_ROWS_OF_THUMBNAILS = 8
_MOST_ROWS_OF_PLAYERS = 2
_WIDTH = 116
_MISSING = object()


def as_text(source: Source, name: str, settings: Settings) -> str:
    return text_of(overview(source, RECORDS), name, _steps(source, settings))


def as_html(source: Source, name: str, settings: Settings) -> str:
    found, rows, pictured, played = overview(source, RECORDS), list[list[str]](), 0, 0
    for feature, kind, values in _table(found, _MOST_FEATURES):
        images = [thumbnails(value) if pictured < _MOST_ROWS_OF_THUMBNAILS else "" for value in values]
        sounds = [player(value) if played < _MOST_ROWS_OF_PLAYERS else "" for value in values]
        pictured, played = pictured + any(images), played + any(sounds)
        width = 240 if len(found.features) == 1 else 60
        cells = [faint("missing") if value is _MISSING else short(value, width) for value in values]
        rows.append([unbroken(feature), unbroken(kind), *map(lines, images, sounds, cells)])
    header = ["feature", "type", *(f"record {number}" for number in range(len(found.records)))]
    return html_page(name, _summary(found), _notes(found, _steps(source, settings), _MOST_FEATURES), header, rows)


def text_of(found: Overview, name: str, remarks: list[str], most_features: int = _MOST_FEATURES) -> str:
    table, rows = _table(found, most_features), []
    width = max(_WIDTH - sum(max((len(row[i]) + 2 for row in table), default=0) for i in (0, 1)), 40)
    for feature, kind, values in table:
        cells = ["missing" if value is _MISSING else short(value, width) for value in values]
        if len(" | ".join(cells)) <= width:
            cells = [" | ".join(cells)]
        rows.append([feature, kind, cells[0]])
        rows += [["", "", cell] for cell in cells[1:] if len(table) <= 8]
    return text_page(
        name, _summary(found), _notes(found, remarks, most_features), ["feature", "type", "first records"], rows
    )


def _table(found: Overview, most: int) -> list[tuple[str, str, list[Any]]]:
    """Each feature's name, its type and its value in each record."""
    if not found.features or not all(isinstance(record, Mapping) for record in found.records):
        return [("(record)", type(found.records[0]).__name__, found.records)] if found.records else []
    table = []
    for name, feature in list(found.features.items())[:most]:
        flag = side_name(name, "present", found.features)
        values = [
            record.get(name, _MISSING) if not feature.optional or record.get(flag, True) else _MISSING
            for record in found.records
        ]
        table.append((clipped(str(name), 80), type_of(feature), values))
    return table


def _summary(found: Overview) -> str:
    files = counted(len(found.files), f"{' or '.join(found.formats)} file")
    records = "" if found.num_records is None else f"{counted(found.num_records, 'record')} in "
    compression = " and ".join(kind or "not compressed" for kind in found.compressions)
    return ", ".join(filter(None, [f"of {records}{files}", byte_size(sum(f.size for f in found.files)), compression]))


def _notes(found: Overview, remarks: list[str], most_features: int) -> list[str]:
    names = [file.name for file in found.files]
    notes = [f"Files: {', '.join(names if len(names) <= 3 else [names[0], '…', names[-1]])}"] * bool(names)
    notes += remarks
    if found.inferred_from is not None:
        read = counted(found.inferred_from, "record")
        notes.append(f"A sample of the first {read}, since there is no index yet. Inferred types may still change.")
    if found.before:
        notes.append(f"Shown as the records go into {found.before}(), which needs a pass over all of them.")
    if found.raw:
        notes.append("The payloads are not Examples: read them with raw=True. Protobuf fields are shown by number.")
    if len(found.features) > most_features:
        notes.append(f"The first {most_features} of {len(found.features):,} features are shown.")
    if found.problem:
        notes.append(clipped(f"Reading fails with {type(found.problem).__name__}: {found.problem}", 1000))
    return notes


def _steps(source: Source, settings: Settings) -> list[str]:
    """A line about the methods that were applied, if any were."""
    steps = list(_methods(source))
    if settings.mix:
        steps = ["mix" if step == "concat" else step for step in steps]
    elif settings.shuffled:
        method = "stream" if settings.streams else "shuffle"
        steps.append(f"{method}(seed={settings.seeds[-1]})" if settings.seeds else f"{method}()")
    if settings.packing:
        method = "chunk" if settings.packing.joins else "pack"
        steps.append(f"{method}({', '.join(map(repr, settings.packing.names))}, {settings.packing.size})")
    if settings.batch_size:
        steps.append(f"batch({settings.batch_size}{', drop_last=True' * settings.drop_last})")
    if settings.budget:
        steps.append(f"batch(max_tokens={dict(settings.budget.limits)})")
    if settings.laps != 1 and not settings.streams:
        before_batch = settings.spanning and (settings.batch_size or settings.budget)
        steps.insert(len(steps) - bool(before_batch), f"repeat({'' if settings.laps is None else settings.laps})")
    return [f"Steps: {' → '.join(steps)}"] if steps else []


def _methods(source: Source) -> Iterator[str]:
    if len(source.parents) == 1:
        yield from _methods(source.parents[0])
    if method := source.method:
        yield method
