"""Inferring a CSV column's type from every value in it, and noticing the values and rows that are not data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._native.jit import F64, U8, F64Out, U8Out, kernel
from ...errors import RowError
from ...features import Feature, cast
from .numbers import BOOL, CODE, EMPTY, FLOAT, INTEGER, MISSING, NULL, TEXT, WIDE, Numbers

_LOOKS_PER_CHUNK = 200
_FEWEST_NUMBERS = 5  # Fewer are no evidence of what a column is.
_SPELLED_NUMBER = re.compile(
    r"""(?=.*\d) ['(]? [-+−–－]? (?:[$€£¥₹]\s?-?)?
    (?: \d{1,3} (?:,\d\d)* (?:[.,'’\s٬，]\d{3})+ | \d* ) (?:[.,٫．]\d+)? (?:[eE][-+]?\d+)?
    (?:\s?[%$€£¥₹])? [-)]?""",
    re.VERBOSE,
)
_MARKER = re.compile(r"[-?.–—]+|#[A-Z/0]+[!?]|\\N")
_ADDRESS = re.compile(r"\d+(?:\.\d+){3}|\+?\d{3}(?:[. ]\d{3}){2,}|\+[\d ]+")  # Of a host or a telephone.
_TOTAL = re.compile(
    r"(?:^|[,;|\t])\W*(?:grand |sub)?(?:total[es]?|sum|summe|gesamt\w*|totaal|all(?! \w)|итого|всего|[合总總][计計])\b",
    re.IGNORECASE,
)

# The fields of a tally: counts of values, the sum of the finite numbers, and the size of the largest.
_NUMBERS, _TEXTS, _SUM, _PEAK, _FIELDS = range(5)

# What text can be, in the order in which it tells what a column is. ODD may be a number, or stand for one.
ADDRESS, ODD, WORD = range(3)


class Seen(NamedTuple):
    """What a column holds: the kinds of its values as bits, how many are numbers and text, and the largest size."""

    kinds: int
    numbers: int
    texts: int
    peak: float


def feature_of(seen: Seen, float_dtype: str) -> Feature:
    """The first of bool, int64, `float_dtype`, float64 and str that alters no value."""
    present, optional = seen.kinds & ~MISSING, bool(seen.kinds & MISSING)
    if present == BOOL:
        return Feature("bool", optional=optional)
    if present in (INTEGER, INTEGER | WIDE):
        return Feature("int64", default=-1 if optional else None, optional=optional)
    if present & (TEXT | CODE | BOOL | WIDE) or (not present and seen.kinds & NULL):
        return Feature("str", optional=bool(seen.kinds & EMPTY))
    overflows = cast(np.array([seen.peak]), Feature(float_dtype).numpy_dtype)[1] >= 0
    return Feature("float64" if overflows else float_dtype, optional=optional)


def doubt(seen: Seen, name: str, rank: int, text: str) -> str | None:
    """Why a column with this example of its text is refused, if reading it as text would most likely hide numbers."""
    (kinds, numbers, texts, _), otherwise = seen, "to read the column as text, give it Feature(str)"
    if _SPELLED_NUMBER.fullmatch(text) and (numbers or rank == ODD):
        cause = "a number with another decimal mark, separators between thousands, a unit, or other signs or digits"
        return f"holds {text!r}, which looks like {cause}; pass decimal=',' for a decimal comma; {otherwise}"
    if numbers and text == name:
        return f"has its own name among its numbers, so a header is among the rows; {otherwise}"
    has_digits = any(map(str.isdigit, text))
    are_codes = kinds & (CODE | WIDE) or (has_digits and not kinds & FLOAT)
    is_rare = texts <= max(numbers // (10 if kinds & FLOAT and not has_digits else 100), 1)
    if (numbers and rank == ODD) or (numbers >= _FEWEST_NUMBERS and is_rare and not are_codes):
        return f"holds {text!r} among numbers; pass na_value={text!r} if that marks a missing one; {otherwise}"
    return None


class Tally:
    """The columns of one file that are inferred, over the rows so far."""

    def __init__(self, names: Sequence[str], encoding: str) -> None:
        self.names, self._encoding = names, encoding
        self._kinds, self._fields = np.zeros(len(names), np.uint8), np.zeros((len(names), _FIELDS))
        self.examples = dict.fromkeys(names, (-1, 0, ""))  # The rank, offset and value of the most telling text.

    def add(self, cells: Numbers, base: int) -> None:
        """Take in rows of these columns."""
        _add_up(cells.kinds, cells.floats, self._kinds, self._fields.reshape(-1))
        for column in np.flatnonzero(self._kinds & TEXT).tolist():
            name, width = self.names[column], len(self.names)
            if self.examples[name][0] == WORD:
                continue
            for cell in column + width * np.flatnonzero(cells.kinds[column::width] == TEXT)[:_LOOKS_PER_CHUNK]:
                text = str(cells.fields.view(cell)[:100], self._encoding, "replace").strip()
                is_odd = text == name or _SPELLED_NUMBER.fullmatch(text) or _MARKER.fullmatch(text)
                rank = WORD if not is_odd else ADDRESS if _ADDRESS.fullmatch(text) else ODD
                if rank > self.examples[name][0]:
                    self.examples[name] = rank, base + int(cells.fields.starts[cell]), text
                if rank == WORD:
                    break

    def refuse_totals(self, cells: Numbers, line: memoryview) -> None:
        """Raise `RowError` if the last of these new rows has both the label and the sums of a row of totals."""
        if not (label := _TOTAL.search(str(line[:200], self._encoding, "replace"))):
            return
        width, fields = len(self.names), self._fields.copy()
        _add_up(cells.kinds[:-width], cells.floats[:-width], self._kinds.copy(), fields.reshape(-1))
        values = cells.floats[-width:]  # What is no number is 0.
        is_sum = (values != 0) & np.isclose(values, fields[:, _SUM], rtol=1e-3, atol=0)
        is_telling = (fields[:, _NUMBERS] >= _FEWEST_NUMBERS) & (np.abs(values) != fields[:, _PEAK])
        if (is_sum & is_telling).any() or (label.start() == 0 and is_sum.any() and not values[~is_sum].any()):
            cause = "the last row holds the totals of the others; pass skip_damaged= with the count of such files"
            advice = "to leave it out, or give each column of numbers a Feature if it is a record"
            raise RowError(len(cells.kinds) // width - 1, f"{cause} {advice}")

    def seen(self) -> dict[str, Seen]:
        rows = zip(self.names, self._kinds.tolist(), self._fields.tolist())
        return {name: Seen(kinds, int(own[_NUMBERS]), int(own[_TEXTS]), own[_PEAK]) for name, kinds, own in rows}


@kernel
def _add_up(kinds: U8, floats: F64, found: U8Out, fields: F64Out) -> None:
    for cell in range(0, len(kinds), len(found)):
        for column in range(len(found)):
            kind, value, own = kinds[cell + column], floats[cell + column], column * _FIELDS
            found[column] |= kind
            fields[own + _NUMBERS] += kind & (INTEGER | FLOAT) != 0
            fields[own + _TEXTS] += kind == TEXT
            if abs(value) < np.inf:
                fields[own + _SUM] += value
                fields[own + _PEAK] = max(fields[own + _PEAK], abs(value))
