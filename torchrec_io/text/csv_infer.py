"""Inferring a CSV column's type from every value in it, and noticing the values and rows that are not data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..blobs import Blobs
from ..features import Feature
from ..native.jit import F64, U8, F64Out, U8Out, kernel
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
_TOTAL = re.compile(
    r"""\W* (?:grand\s)? (?:total[es]?|sum|summe|gesamt|totaal|итого|всего|[合总總][计計]) [\s:"]* (?:[,;|\t\r\n]|$)""",
    re.VERBOSE | re.IGNORECASE,
)

# The fields of a tally: counts of values, and then the sum and the largest size of the numbers.
_NUMBERS, _TEXTS, _GAPS, _SUM, _PEAK, _FIELDS = range(6)


@dataclass
class Seen:
    """What one column holds.

    Attributes:
        kinds: the kinds of all its values, as bits.
        numbers, texts: how many values are of those kinds.
        word: the offset and value of the first that is plainly text.
        odd: the same for the first number in another spelling, or mark of a missing one.
    """

    kinds: int = 0
    numbers: int = 0
    texts: int = 0
    word: tuple[int, str] | None = None
    odd: tuple[int, str] | None = None

    def __add__(self, other: Seen) -> Seen:
        counts = self.numbers + other.numbers, self.texts + other.texts
        return Seen(self.kinds | other.kinds, *counts, self.word or other.word, self.odd or other.odd)

    def look_at(self, texts: Blobs, name: str, base: int, encoding: str) -> None:
        """Take in some of the column's values that are not numbers."""
        for i in range(min(len(texts), _LOOKS_PER_CHUNK)):
            text = str(texts.view(i)[:100], encoding, "replace").strip()
            if not (text == name or _SPELLED_NUMBER.fullmatch(text) or _MARKER.fullmatch(text)):
                self.word = base + int(texts.starts[i]), text
                return
            self.odd = self.odd or (base + int(texts.starts[i]), text)

    def doubt(self, name: str) -> str | None:
        """Why the column is refused, if reading it as text would most likely hide numbers. It quotes `word or odd`."""
        if not (found := self.word or self.odd):
            return None
        text, otherwise = found[1], "to read the column as text, give it Feature(str)"
        if _SPELLED_NUMBER.fullmatch(text):
            cause = "a number with another decimal mark, separators between thousands, a unit, or other signs or digits"
            return f"holds {text!r}, which looks like {cause}; pass decimal=',' for a decimal comma; {otherwise}"
        if not self.kinds & (INTEGER | FLOAT) or (self.word and not self._is_stray(text)):
            return None
        if text == name:
            return f"has its own name among its numbers, so a header is among the rows; {otherwise}"
        return f"holds {text!r} among numbers; pass na_value={text!r} if that marks a missing one; {otherwise}"

    def _is_stray(self, word: str) -> bool:
        """Whether the text is rare, and the column does not look like codes, of which some have letters."""
        has_digits, has_fractions = any(map(str.isdigit, word)), bool(self.kinds & FLOAT)
        if self.kinds & (CODE | WIDE) or (has_digits and not has_fractions) or self.numbers < _FEWEST_NUMBERS:
            return False
        return self.texts <= max(self.numbers // (10 if has_fractions and not has_digits else 100), 1)

    def feature(self, float_dtype: str) -> Feature:
        """The first of bool, int64, a float and str that alters no value."""
        kinds, optional = self.kinds & ~MISSING, bool(self.kinds & MISSING)
        if kinds == BOOL:
            return Feature("bool", optional=optional)
        if kinds in (INTEGER, INTEGER | WIDE):
            return Feature("int64", optional=optional)
        if kinds & (TEXT | CODE | BOOL | WIDE) or (not kinds and self.kinds & NULL):
            return Feature("str", optional=bool(self.kinds & EMPTY))
        return Feature(float_dtype, optional=optional)


class Tally:
    """The columns of one file that are inferred, over the rows so far."""

    def __init__(self, names: Sequence[str], encoding: str) -> None:
        self.names, self._encoding = names, encoding
        self._seen = [Seen() for _ in names]
        self._kinds, self._fields = np.zeros(len(names), np.uint8), np.zeros((len(names), _FIELDS))
        self._has_word = np.zeros(len(names), bool)

    def add(self, cells: Numbers, base: int) -> None:
        """Take in rows of these columns."""
        found, width = np.empty_like(self._kinds), len(self.names)
        _add_up(cells.kinds, cells.floats, found, self._fields.reshape(-1))
        self._kinds |= found
        for slot in np.flatnonzero((found & TEXT != 0) & ~self._has_word).tolist():
            texts = cells.fields[slot + width * np.flatnonzero(cells.kinds[slot::width] == TEXT)]
            self._seen[slot].look_at(texts, self.names[slot], base, self._encoding)
            self._has_word[slot] = bool(self._seen[slot].word)

    def end_in_totals(self, cells: Numbers, line: memoryview) -> bool:
        """Whether the last of these new rows is labelled a total and looks like one, or holds nothing but sums."""
        width, fields = len(self.names), self._fields.copy()
        _add_up(cells.kinds[:-width], cells.floats[:-width], np.empty_like(self._kinds), fields.reshape(-1))
        (counts, texts, gaps, sums, peaks), kinds, values = fields.T, cells.kinds[-width:], cells.floats[-width:]
        is_number, size = kinds & (INTEGER | FLOAT) != 0, np.abs(values)
        is_sum = is_number & np.isfinite(sums) & np.isclose(values, sums, rtol=1e-3, atol=0)
        if _TOTAL.match(str(line[:200], self._encoding, "replace")):
            is_only_gap = (kinds == EMPTY) & (gaps == 0) & (counts + texts >= _FEWEST_NUMBERS)
            return bool(((is_sum & (size > peaks)) | is_only_gap).any())
        return bool((is_sum == is_number).all() and (is_sum & (size > 2 * peaks) & (counts >= _FEWEST_NUMBERS)).any())

    def seen(self) -> dict[str, Seen]:
        for seen, kinds, fields in zip(self._seen, self._kinds.tolist(), self._fields.tolist()):
            seen.kinds, seen.numbers, seen.texts = kinds, int(fields[_NUMBERS]), int(fields[_TEXTS])
        return dict(zip(self.names, self._seen))


@kernel
def _add_up(kinds: U8, floats: F64, found: U8Out, fields: F64Out) -> None:
    width = len(found)
    for slot in range(width):
        bits = numbers = texts = gaps = 0
        total, peak = fields[slot * _FIELDS + _SUM], fields[slot * _FIELDS + _PEAK]
        for cell in range(slot, len(kinds), width):
            kind, value = kinds[cell], floats[cell]
            bits |= kind
            numbers += kind & (INTEGER | FLOAT) != 0
            texts += kind == TEXT
            gaps += kind == EMPTY
            if value == value:
                total, peak = total + value, max(peak, abs(value))
        found[slot], own = bits, fields[slot * _FIELDS :]
        own[_NUMBERS] += numbers
        own[_TEXTS] += texts
        own[_GAPS] += gaps
        own[_SUM], own[_PEAK] = total, peak
