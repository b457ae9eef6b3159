"""Which datasets a converter takes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..columns.values import how_to_get_records
from ..sources.base import Source


def source_of(data: object, converter: str, writer: str, call: str) -> Source:
    """The records of a dataset. Raises if it has a stage that would give other records, since none is applied.

    `writer` is the format's writer, and `call` its method called with a `record`.
    """
    source = getattr(data, "source", data)
    if not isinstance(source, Source):
        given = f"{type(data).__module__.partition('.')[0]}.{type(data).__name__}".removeprefix("builtins.")
        loop = f"`for record in {how_to_get_records(data) or 'data'}: writer.{call}`"
        cause = f"{converter} takes one of torchrec_io's datasets, not a {given}"
        raise TypeError(f"{cause}; give other data to a {writer}, as dicts: {loop}")
    for stage, fix in _unapplied(data._pipeline) if hasattr(data, "_pipeline") else ():
        raise ValueError(f"{converter} writes each record once, as it is, and cannot apply {stage}. {fix}")
    return source


def _unapplied(pipeline: Any) -> Iterator[tuple[str, str]]:
    settings, by_hand = pipeline.settings, "or loop over this dataset and give what it yields to a writer"
    if settings.packing:
        yield "pack()", f"Convert the dataset before pack() and pack when reading, {by_hand}"
    if settings.mix:
        yield "mix()", f"Convert each dataset, or concat() of them, and mix when reading, {by_hand}"
    if pipeline.maps:
        yield "a map() after batch()", f"Map the records before batch(), {by_hand}"
    if pipeline.rank and pipeline.rank[1] > 1:
        rank, world = pipeline.rank
        fix = f"For one part of {world}, convert ds.slice({rank}, None, {world}); for all, leave out shard()"
        yield f"shard({rank}, {world})", fix
    if settings.laps != 1:
        yield "repeat()", f"Convert the dataset before repeat(), or concat(ds, ds, ...) for several copies, {by_hand}"
    if settings.drop_last and (spare := len(pipeline.source) % settings.batch_size):
        yield "drop_last", f"Convert the dataset before batch(), or ds.slice(0, -{spare}) to drop its last records"
