"""`inspect`, `head`, `count` and `index`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from ..columns.column import to_records
from ..errors import NotExampleError, SchemaError
from ..explore import view
from ..explore.overview import Overview, files_of, overview
from ..explore.statistics import describe
from ..explore.tables import byte_size, counted
from ..sources.base import Source
from .inputs import Input
from .output import near, say, write_json

_SAMPLE = 10_000


def inspect(given: Input, stats: bool, as_json: bool) -> None:
    source = given.open()
    found = overview(source, view.RECORDS)
    if found.problem:
        raise found.problem
    statistics = describe(given.as_payloads().open() if found.raw else source, _SAMPLE) if stats else None
    if as_json:
        facts = _facts(given, found)
        if statistics is not None:
            fields = {
                name: {key: part._asdict() if hasattr(part, "_asdict") else part for key, part in asdict(s).items()}
                for name, s in statistics.items()
            }
            facts["statistics"] = {"records": statistics.records, "features": fields}
        write_json([facts])
        return
    splits = ", ".join(f"{name} ({count:,})" for name, count in given.splits.items())
    say(*view.text_of(found, "Dataset", [f"Splits: {splits}"] * bool(splits), len(found.features)).split("\n"))
    if statistics is not None:
        say("", *repr(statistics).split("\n"))


def _facts(given: Input, found: Overview) -> dict[str, Any]:
    return {
        "format": given.kind,
        "files": [{"path": file.path, "bytes": file.size} for file in found.files],
        "bytes": sum(file.size for file in found.files),
        "compression": [kind for kind in found.compressions if kind],
        "records": found.num_records,
        "sampled_records": found.inferred_from,
        "raw": found.raw or given.raw,
        **({"splits": given.splits} if given.splits else {}),
        "features": {name: asdict(feature) for name, feature in found.features.items()},
    }


def head(given: Input, count: int, always_base64: bool) -> None:
    start = _opened(given, lambda source: source.preview(max(count, 1)))
    for ids in start.blocks("Reading", min(count, len(start))):
        write_json(to_records(start.read(ids)), always_base64)


def count(given: Input, as_json: bool) -> None:
    source = given.open()
    # Unless the full index is there, the framing is enough. It also serves payloads that are not Examples.
    if given.kind == "tfrecord" and not _is_counted(source):
        source = given.as_payloads().open()
    if as_json:
        files = [{"path": f.path, "records": n} for f, n in zip(files_of(source), source.layout.counts.tolist())]
        write_json([{"format": given.kind, "records": len(source), "files": files}])
    else:
        say(str(len(source)))


def _is_counted(source: Source) -> bool:
    try:
        return source.preview(1) is source and len(source) >= 0
    except SchemaError:
        return False


def index(given: Input, save: bool, save_to: str | None, as_json: bool) -> None:
    if given.kind == "kaldi":
        raise ValueError("Kaldi archives have no index; convert them to records")
    source = _opened(given, lambda source: source)
    saved = list(dict.fromkeys(path for leaf in source.leaves() if save for path in leaf.save_index(save_to)))
    layout = source.layout
    for first in np.unique(layout.firsts[:-1][layout.counts > 0]).tolist() if not saved else ():
        source.place(first)  # Some formats index a file on first use.
    files = files_of(source)
    if as_json:
        write_json([{"format": given.kind, "records": len(source), "files": len(files), "saved": saved}])
        return
    size = byte_size(sum(file.size for file in files))
    say(f"Indexed {counted(len(source), 'record')} in {counted(len(files), 'file')}, {size}")
    for path in saved:
        say(f"Saved {near(path)}")


def _opened(given: Input, part: Callable[[Source], Source]) -> Source:
    """A part of the source with its features worked out, or else of the payloads if they are not Examples."""
    try:
        source = part(given.open())
        if source.features or not len(source):
            return source
    except SchemaError as error:
        if given.kind not in ("tfrecord", "arrayrecord") or given.features or not isinstance(error, NotExampleError):
            raise
    warnings.warn("the payloads are not Examples, so they are taken as bytes", stacklevel=1)
    return part(given.as_payloads().open())
