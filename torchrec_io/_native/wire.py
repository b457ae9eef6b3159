"""The protobuf wire format inside kernels: fields and varints. Buffers that are read must end in `SLACK`."""

from __future__ import annotations

from typing import Any

from numba import types

from . import wide
from .compiler import cpu_has
from .jit import U8, U8Out, helper
from .memory import (
    call_llvm,
    count_ones,
    drop_lowest_one,
    high_bits,
    leading_zeros,
    load8,
    load64,
    primitive,
    shift_right,
    store8,
    store64,
    trailing_zeros,
)

FIELD_1, FIELD_2, FIELD_3, FIELD_4 = 0x0A, 0x12, 0x1A, 0x22
"""The tags of length-delimited fields."""


@primitive(types.int64, 2)
def _extract_bits(context: Any, builder: Any, word: Any, mask: Any) -> Any:
    return call_llvm(builder, "x86.bmi.pext.64", word.type, word, mask)


# Early Ryzens have the instruction too, but take hundreds of cycles for it. They have SSE4a but not VAES.
_HAS_FAST_EXTRACT = cpu_has("bmi2") and (cpu_has("vaes") or not cpu_has("sse4a"))


@helper
def _squeeze(word: int) -> int:
    """Join the low seven bits of each byte."""
    if _HAS_FAST_EXTRACT:
        return _extract_bits(word, 0x7F7F7F7F7F7F7F7F)
    word = (word & 0x007F007F007F007F) | (word & 0x7F007F007F007F00) >> 1
    word = (word & 0x00003FFF00003FFF) | (word & 0x3FFF00003FFF0000) >> 2
    return (word & 0x000000000FFFFFFF) | (word & 0x0FFFFFFF00000000) >> 4


@helper
def read_size(buffer: U8, at: int) -> tuple[int, int]:
    """A varint below 2**56 and the offset after it. A longer one gives a value that fits no buffer."""
    word = load64(buffer, at)
    if not word & 0x80:
        return word & 0x7F, at + 1
    bits = trailing_zeros(~word & ~0x7F7F7F7F7F7F7F7F) + 1
    if bits > 64:
        return 1 << 60, at + 8
    return _squeeze(word & shift_right(-1, 64 - bits)), at + (bits >> 3)


@helper
def read_field(buffer: U8, at: int, end: int) -> tuple[int, int, int]:
    """The tag, start and stop of a length-delimited field. The tag is -1 if the field would pass `end`."""
    size, start = read_size(buffer, at + 1)
    if start + size > end:
        return -1, end, end
    return load8(buffer, at), start, start + size


@helper
def short_varint(buffer: U8, at: int, size: int) -> int:
    """The varint of `size` bytes, which is from 1 to 8."""
    return _squeeze(load64(buffer, at) & shift_right(-1, 64 - 8 * size))


@helper
def _last_bytes(buffer: U8, at: int, end: int) -> int:
    """A bit for each of the next 64 bytes before `end` that ends a varint."""
    return ~high_bits(buffer, at) & shift_right(-1, max(64 - (end - at), 0))


@helper
def count_varints(buffer: U8, at: int, end: int) -> int:
    count = 0
    while at < end:
        count += count_ones(_last_bytes(buffer, at, end))
        at += 64
    return count


@helper
def read_varints(buffer: U8, at: int, end: int, out: U8Out, to: int) -> bool:
    """Store packed varints as int64, and say whether all were legal and had room.

    Their ends come from a bit mask, so no value waits for the one before it.
    """
    while wide.AVAILABLE and at < end:
        ends = _last_bytes(buffer, at, end)
        size = 64 - leading_zeros(ends)
        inner = ~ends & shift_right(-1, 64 - max(size, 1))
        inner &= inner >> 1
        inner &= inner >> 2
        if not ends or inner & inner >> 4:  # A varint has more than eight bytes.
            break
        if to + 8 * count_ones(ends) > len(out):
            return False
        wide.store_varints(buffer, at, ends, out, to)
        at, to = at + size, to + 8 * count_ones(ends)
    block = at
    while block < end:
        ends = _last_bytes(buffer, block, end)
        if to + 8 * count_ones(ends) > len(out):
            return False
        while ends:
            size = block + trailing_zeros(ends) + 1 - at
            if size <= 8:
                value = short_varint(buffer, at, size)
            elif size <= 10:
                value = short_varint(buffer, at, 8) | (load8(buffer, at + 8) & 0x7F) << 56
                value |= (load8(buffer, at + 9) & (size - 9)) << 63
            else:
                return False
            store64(out, to, value)
            to += 8
            at += size
            ends = drop_lowest_one(ends)
        block += 64
    return True


@helper
def varint_size(value: int) -> int:
    return (70 - leading_zeros(value | 1)) * 37 >> 8


@helper
def write_varint(out: U8Out, to: int, value: int) -> int:
    """Write a varint and return the offset after it. It may overwrite the seven bytes that follow."""
    size = varint_size(value)
    word = (value & 0x000000000FFFFFFF) | (value & 0x00FFFFFFF0000000) << 4
    word = (word & 0x00003FFF00003FFF) | (word & 0x0FFFC0000FFFC000) << 2
    word = (word & 0x007F007F007F007F) | (word & 0x3F803F803F803F80) << 1
    if size <= 8:
        store64(out, to, word | shift_right(0x0080808080808080, 64 - 8 * size))
    else:
        store64(out, to, word | ~0x7F7F7F7F7F7F7F7F)
        store8(out, to + 8, shift_right(value, 56))
        store8(out, to + 9, 1)
    return to + size


@helper
def write_field(out: U8Out, to: int, tag: int, size: int) -> int:
    """Write the tag and size of a length-delimited field, and return where its content goes."""
    store8(out, to, tag)
    return write_varint(out, to + 1, size)


@helper
def field_size(size: int) -> int:
    return 1 + varint_size(size) + size
