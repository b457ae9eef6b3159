"""Inferring a CSV column's type from every value in it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..blobs import Blobs
from ..features import Feature
from .numbers import BOOL, CODE, EMPTY, FLOAT, INTEGER, MISSING, NULL, TEXT, WIDE

_LOOKS_PER_CHUNK = 200
_SPELLED_NUMBER = re.compile(
    r"""(?=.*\d) ['(]? [-+−–－]? (?:[$€£¥₹]\s?-?)?
    (?: \d{1,3} (?:,\d\d)* (?:[.,'’\s٬，]\d{3})+ | \d* ) (?:[.,٫．]\d+)? (?:[eE][-+]?\d+)?
    (?:\s?[%$€£¥₹])? [-)]?""",
    re.VERBOSE,
)
_MARKER = re.compile(r"[-?.–—]+|#[A-Z/0]+[!?]|\\N")


@dataclass
class Seen:
    """What one column holds.

    Attributes:
        kinds: the kinds of all its values, as bits.
        has_words: some of its text is plainly text, and not a number in another spelling or the mark of a missing one.
        odd: the offset and value of the first text that is one of those.
    """

    kinds: int = 0
    has_words: bool = False
    odd: tuple[int, str] | None = None

    def look_at(self, texts: Blobs, name: str, base: int, encoding: str) -> None:
        """Take in some of the column's values that are not numbers."""
        for i in range(min(len(texts), _LOOKS_PER_CHUNK)):
            text = str(texts.view(i)[:100], encoding, "replace").strip()
            if not (text == name or _SPELLED_NUMBER.fullmatch(text) or _MARKER.fullmatch(text)):
                self.has_words = True
                return
            self.odd = self.odd or (base + int(texts.starts[i]), text)

    def doubt(self, name: str) -> str | None:
        """Why the column is refused, if reading it as text would most likely hide numbers."""
        if self.has_words or not self.odd:
            return None
        text, otherwise = self.odd[1], "to read the column as text, give it Feature(str)"
        if _SPELLED_NUMBER.fullmatch(text):
            cause = "a number with another decimal mark, separators between thousands, a unit, or other signs or digits"
            return f"holds {text!r}, which looks like {cause}; pass decimal=',' for a decimal comma; {otherwise}"
        if not self.kinds & (INTEGER | FLOAT):
            return None
        if text == name:
            return f"has its own name among its numbers, so a header is among the rows; {otherwise}"
        return f"holds {text!r} among numbers; pass na_value={text!r} if that marks a missing one; {otherwise}"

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
