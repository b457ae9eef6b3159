"""What `describe` returns, and how it shows itself."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..features import Feature
from .dimensions import PerDimension
from .tables import Markup, clipped, counted, html_page, lines, text_page, unbroken
from .values import number, short, type_of

_MOST_FEATURES = 200
_BAR_PIXELS = 28


class Padding(NamedTuple):
    """The share of a shuffled pass that is padding, in batches of `batch_size` rows and of `max_tokens` tokens."""

    batch_size: int
    in_batches: float
    max_tokens: int
    in_token_batches: float


@dataclass
class Statistics:
    """One feature, in the records that were read. What does not apply to it is None or empty.

    Attributes:
        present: the share of records that have a value; an empty list is none.
        lengths: percentiles (0, 50, 90, 99 and 100) of the first axis that varies, or of the size of a single string.
        histogram: the number of records in equal ranges of length, by where each starts. The last takes in outliers.
        min, max, mean: over the finite values; `not_finite` counts the others.
        distinct: the number of different values, or None if they were too many or too long to count.
        commonest: values with their counts.
        per_dimension: `mean`, `std`, `q01` and `q99` along the last axis, or overall if no last axis is fixed.
    """

    feature: Feature
    present: float
    lengths: dict[int, int] = field(default_factory=dict)
    histogram: dict[int, int] = field(default_factory=dict)
    min: Any = None
    max: Any = None
    mean: float | None = None
    not_finite: int = 0
    distinct: int | None = None
    commonest: list[tuple[Any, int]] = field(default_factory=list)
    padding: Padding | None = None
    per_dimension: PerDimension | None = field(default=None, compare=False)


class Description(Mapping[str, Statistics]):
    """Statistics by feature name, from `records` of the `num_records` (None if they have not been counted)."""

    def __init__(self, features: dict[str, Statistics], records: int, num_records: int | None) -> None:
        self._features, self.records, self.num_records = features, records, num_records

    def __getitem__(self, name: str) -> Statistics:
        return self._features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __repr__(self) -> str:
        rows = []
        for name, found in self._shown():
            facts = {
                "length": "  ".join(filter(None, [", ".join(_lengths(found)), _sparkline(found)])),
                "range": ", ".join(_range(found)),
                "values": ", ".join(_values(found)),
                "padding": ", ".join(_padding(found)),
            }
            own = [["", "", "", f"{label:8}{text}"] for label, text in facts.items() if text] or [[""] * 4]
            own[0][:3] = name, type_of(found.feature), _percent(found.present)
            rows += own
        return text_page("Statistics", *self._heading(), ["feature", "type", "present", ""], rows)

    def _repr_html_(self) -> str:
        header, rows = ["feature", "present", "length", "range", "values", "padding"], []
        for name, found in self._shown():
            facts = [name, type_of(found.feature)], [_percent(found.present)], [_bars(found), *_lengths(found)]
            cells = *facts, _range(found), _values(found), _padding(found)
            rows.append([lines(*(unbroken(line) for line in cell if line)) for cell in cells])
        used = [i for i in range(len(header)) if any(row[i] for row in rows)]
        kept: list[list[str]] = [[row[i] for i in used] for row in rows]
        return html_page("Statistics", *self._heading(), [header[i] for i in used], kept)

    def _shown(self) -> list[tuple[str, Statistics]]:
        return [(clipped(str(name), 80), found) for name, found in list(self.items())[:_MOST_FEATURES]]

    def _heading(self) -> tuple[str, list[str]]:
        notes = [f"The first {_MOST_FEATURES} of {len(self):,} features are shown."] * (len(self) > _MOST_FEATURES)
        if self.num_records is None:
            return f"of the first {counted(self.records, 'record')}, since there is no index yet", notes
        if self.records < self.num_records:
            return f"of {counted(self.records, 'record')} drawn at random from {self.num_records:,}", notes
        return f"of all {counted(self.records, 'record')}", notes


def _percent(share: float) -> str:
    """Only none is 0%, and only all is 100%."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def _lengths(found: Statistics) -> list[str]:
    if not found.lengths:
        return []
    unit = "" if found.feature.shape else {"str": " characters", "bytes": " bytes"}.get(found.feature.dtype, "")
    least, median, p90, p99, most = found.lengths.values()
    if least == most:
        return [f"{least}{unit}"]
    return [f"{least} to {most}{unit}", f"median {median}", f"90% ≤ {p90}", f"99% ≤ {p99}"]


def _range(found: Statistics) -> list[str]:
    known = [] if found.mean is None else [f"{number(found.min)} to {number(found.max)}", f"mean {number(found.mean)}"]
    return known + [f"{found.not_finite:,} NaN or infinite"] * bool(found.not_finite)


def _values(found: Statistics) -> list[str]:
    repeated = [f"{short(value, 32)} ({count:,} times)" for value, count in found.commonest[:3] if count > 1]
    return ([] if found.distinct is None else [f"{found.distinct:,} distinct"]) + repeated


def _padding(found: Statistics) -> list[str]:
    if not found.padding:
        return []
    size, plain, tokens, bucketed = found.padding
    return [f"{_percent(plain)} in batches of {size}", f"{_percent(bucketed)} with max_tokens={tokens}"]


def _heights(found: Statistics, top: int) -> list[int]:
    return [math.ceil(top * count / max(found.histogram.values())) for count in found.histogram.values()]


def _sparkline(found: Statistics) -> str:
    return "".join("·▁▂▃▄▅▆▇█"[height] for height in _heights(found, 8))


def _bars(found: Statistics) -> Markup:
    style = "display:inline-block;vertical-align:bottom;width:6px;margin-right:1px;background-color:#3f8fd0"
    return Markup("".join(f'<span style="{style};height:{h}px"></span>' for h in _heights(found, _BAR_PIXELS)))
