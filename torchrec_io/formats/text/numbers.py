"""Numbers from decimal text, correctly rounded, together with what kind of value each field holds."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ..._native.jit import I64, U8, F64Out, I64Out, U8Out, helper, kernel
from ..._native.memory import item, load8, load64, multiply, shift_right, trailing_zeros
from ...columns.blobs import Blobs
from ...errors import RowError
from ...features import cast
from .decoding import excerpt
from .scanning import SPACE, TAB

# The bits of a kind. WIDE is an INTEGER that float64 would round. CODE is digits that no number would give back:
# an INTEGER with leading zeros, or a FLOAT that is an integer beyond int64. NULL is a word such as NA.
EMPTY, NULL, INTEGER, WIDE, FLOAT, CODE, BOOL, TEXT = (1 << bit for bit in range(8))
MISSING = EMPTY | NULL

POINT = np.frombuffer(b".", np.uint8)
_PLUS, _MINUS, _ZERO, _E = b"+-0e"
_MAX = (1 << 63) - 1
_EXACT = 1 << 53
_ONES = 0x0101010101010101
_TENS = 10 ** np.arange(19)

# Each power of ten as the sum of two floats. Within this range no product below overflows or loses bits.
_RANGE = 250
_POWERS = [Fraction(10) ** n for n in range(-_RANGE, _RANGE + 1)]
_HEADS = np.array([float(power) for power in _POWERS])
_TAILS = np.array([float(power - Fraction(float(power))) for power in _POWERS])

_NAN, _INF, _INFINITY, _TRUE, _FALSE, *_NULL_WORDS = (
    int.from_bytes(word, "little") for word in b"nan inf infinity true false na n/a #n/a null none <na>".split()
)
_NULLS = tuple(_NULL_WORDS)


class Numbers(NamedTuple):
    """Parsed fields. `integers` holds those of kind INTEGER and BOOL, and `floats` holds every number."""

    fields: Blobs
    kinds: np.ndarray
    integers: np.ndarray
    floats: np.ndarray

    def values(self, dtype: np.dtype) -> np.ndarray:
        """Raises `RowError` for the first field that is no number or does not fit. Only floats are rounded."""
        found = np.bitwise_or.reduce(self.kinds)
        if found & (MISSING | TEXT):
            row = int((self.kinds & (MISSING | TEXT) != 0).argmax())
            raise RowError(row, f"holds {excerpt(self.fields, row)}, which is not a number")
        if dtype.kind in "fc":
            values, changed = cast(self.floats, dtype)
        elif found & FLOAT:
            return self._whole(dtype)
        else:
            values, changed = cast(self.integers, dtype)
        if changed >= 0:
            raise self._misfit(changed, dtype)
        return values

    def _whole(self, dtype: np.dtype) -> np.ndarray:
        """Integers among which are some such as 3.0, or some that only uint64 holds."""
        floating, huge = self.kinds == FLOAT, self.kinds == FLOAT | CODE
        wrong = floating & ~((np.abs(self.floats) < _EXACT) & (self.floats == np.floor(self.floats)))
        if wrong.any():
            raise self._misfit(int(wrong.argmax()), dtype)
        values, changed = cast(np.where(floating, self.floats, 0).astype(np.int64) + self.integers, dtype)
        if changed >= 0:
            raise self._misfit(changed, dtype)
        for row in np.flatnonzero(huge).tolist():
            digits = bytes(self.fields.view(row))
            if dtype != np.uint64 or len(digits) > 100 or not 0 <= int(digits) < 1 << 64:
                raise self._misfit(row, dtype)
            values[row] = int(digits)
        return values

    def _misfit(self, row: int, dtype: np.dtype) -> RowError:
        return RowError(row, f"holds {excerpt(self.fields, row)}, which {dtype} cannot hold")


def parse_numbers(fields: Blobs, points: np.ndarray = POINT) -> Numbers:
    """The fields are `len(points)` equally long runs, each with its own decimal mark. Outer blanks are allowed."""
    kinds, floats = np.empty(len(fields), np.uint8), np.empty(len(fields), np.float64)
    integers, hard = np.empty((2, len(fields)), np.int64)
    for i in hard[: _parse(fields.buffer, fields.starts, fields.stops, points, kinds, integers, floats, hard)].tolist():
        floats[i] = float(bytes(fields.view(i)).replace(b",", b"."))
    return Numbers(fields, kinds, integers, floats)


@kernel
def _parse(
    buffer: U8, starts: I64, stops: I64, points: U8, kinds: U8Out, integers: I64Out, floats: F64Out, hard: I64Out
) -> int:
    """Lists in `hard`, and counts, the rare numbers whose rounding is left to Python."""
    count, run = 0, len(starts) // max(len(points), 1)
    for row in range(len(points)):
        for i in range(row * run, (row + 1) * run):
            start, size = item(starts, i), item(stops, i) - item(starts, i)
            word, digits = _next_digits(buffer, start)
            if 0 < size <= digits and (size == 1 or word & 15):  # The commonest field by far: a short, plain integer.
                kinds[i], integers[i], floats[i] = INTEGER, _value_of(word, size), _value_of(word, size)
                continue
            minus = 1 * (load8(buffer, start) == _MINUS)
            if size <= 16 and minus + digits > 0:  # The next commonest is like -1.25. Its digits fit a float exactly.
                word, digits = _next_digits(buffer, start + minus)
                (part, most), places = _next_digits(buffer, start + minus + digits + 1), size - minus - digits - 1
                if 0 < places <= most and load8(buffer, start + minus + digits) == points[row]:
                    value = _value_of(word, digits) * item(_TENS, places) + _value_of(part, places)
                    kinds[i], integers[i], floats[i] = FLOAT, 0, value / item(_TENS, places) * (1 - 2 * minus)
                    continue
            kinds[i], integers[i], floats[i], is_hard = _field(buffer, start, start + size, points[row])
            if is_hard:
                hard[count] = i
                count += 1
    return count


@helper
def _field(buffer: U8, start: int, stop: int, point: int) -> tuple[int, int, float, bool]:
    while start < stop and (load8(buffer, start) == SPACE or load8(buffer, start) == TAB):
        start += 1
    while start < stop and (load8(buffer, stop - 1) == SPACE or load8(buffer, stop - 1) == TAB):
        stop -= 1
    if start >= stop:
        return EMPTY, 0, 0.0, False
    sign = 1 - 2 * (load8(buffer, start) == _MINUS)
    first = start + ((sign < 0) | (load8(buffer, start) == _PLUS))
    at, digits, dropped = _digits(buffer, first, stop, 0, 0)
    count, exponent, kind = at - first, dropped, FLOAT
    if at == stop and count:
        code = CODE * ((load8(buffer, first) == _ZERO) & (count > 1))
        if not dropped:
            return INTEGER | code | WIDE * (digits > _EXACT), sign * digits, sign * float(digits), False
        if sign < 0 and dropped == 1 and digits == _MAX // 10 and load8(buffer, at - 1) == _ZERO + 8:
            return INTEGER | code | WIDE, -_MAX - 1, -float(_MAX), False
        kind = FLOAT | CODE
    if at < stop and load8(buffer, at) == point:
        end, digits, dropped = _digits(buffer, at + 1, stop, digits, dropped)
        count, exponent, at = count + end - at - 1, dropped - (end - at - 1), end
    if not count:
        return _word(buffer, first, stop, sign, first > start)
    if at < stop:
        if load8(buffer, at) | 32 != _E or at + 1 == stop:
            return TEXT, 0, 0.0, False
        negative = load8(buffer, at + 1) == _MINUS
        at += 1 + (negative | (load8(buffer, at + 1) == _PLUS))
        end, power, _ = _digits(buffer, at, stop, 0, 0)
        if end == at or end < stop:
            return TEXT, 0, 0.0, False
        exponent += min(power, 1 << 40) * (1 - 2 * negative)
    value, is_hard = _scaled(digits, exponent, dropped > 0)
    return kind, 0, sign * value, is_hard


@helper
def _digits(buffer: U8, at: int, stop: int, value: int, dropped: int) -> tuple[int, int, int]:
    """Append a run of digits to `value`, eight at a time. Those that would overflow it are counted in `dropped`."""
    while True:
        word, count = _next_digits(buffer, at)
        count = min(count, stop - at)
        if value < item(_TENS, 18 - count):
            value = value * item(_TENS, count) + _value_of(word, count)
        else:
            for k in range(count):
                digit = word >> 8 * k & 15
                if dropped or value > (_MAX - digit) // 10:
                    dropped += 1
                else:
                    value = 10 * value + digit
        at += count
        if count < 8:
            return at, value, dropped


@helper
def _next_digits(buffer: U8, at: int) -> tuple[int, int]:
    """Eight bytes, with each digit as its value, and how many of the first are digits."""
    word = load64(buffer, at) ^ _ZERO * _ONES
    others = word & ~(15 * _ONES) | ((word & 15 * _ONES) + 6 * _ONES) & 16 * _ONES
    return word, trailing_zeros(others) >> 3


@helper
def _value_of(word: int, count: int) -> int:
    """The number that the first `count` digits of such a word spell."""
    word = word << 32 - 4 * count << 32 - 4 * count
    word = shift_right(multiply(word, 1 + (10 << 8)), 8) & 0x00FF00FF00FF00FF
    word = shift_right(multiply(word, 1 + (100 << 16)), 16) & 0x0000FFFF0000FFFF
    return shift_right(multiply(word, 1 + (10000 << 32)), 32)


@helper
def _scaled(digits: int, exponent: int, is_cut: bool) -> tuple[float, bool]:
    """`digits * 10**exponent`, and whether it lies too near the middle of two floats to tell which is closer."""
    if digits <= _EXACT and -22 <= exponent <= 0:
        return digits / _HEADS[_RANGE - exponent], False
    if abs(exponent) > _RANGE:
        return 0.0, True
    low = digits & 0x7FF if digits > _EXACT else 0
    high, head = float(digits - low), _HEADS[_RANGE + exponent]
    product = high * head
    (a, b), (c, d) = _halves(high), _halves(head)
    lost = a * c - product + a * d + b * c + b * d  # Dekker's exact product.
    rest, doubt = lost + high * _TAILS[_RANGE + exponent] + low * head, product * 2.0**-90
    value = product + (rest - doubt)
    return value, value != product + (rest + doubt + head * is_cut)


@helper
def _halves(value: float) -> tuple[float, float]:
    spread = value * (2.0**27 + 1)
    upper = spread - (spread - value)
    return upper, value - upper


@helper
def _word(buffer: U8, at: int, stop: int, sign: int, is_signed: bool) -> tuple[int, int, float, bool]:
    word = 0
    for k in range(stop - at if stop - at <= 8 else 0):
        byte = load8(buffer, at + k)
        word |= (byte | 32 if byte >= 64 else byte or 1) << 8 * k
    if word == _NAN:
        return FLOAT, 0, math.nan, False
    if word == _INF or word == _INFINITY:
        return FLOAT, 0, sign * math.inf, False
    if is_signed:
        return TEXT, 0, 0.0, False
    if word == _TRUE or word == _FALSE:
        return BOOL, int(word == _TRUE), 1.0 * (word == _TRUE), False
    return NULL if word in _NULLS else TEXT, 0, 0.0, False
