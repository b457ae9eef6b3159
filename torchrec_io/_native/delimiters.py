"""Finding the bytes that end lines and fields, 32 at a time."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from .jit import U8, helper
from .memory import BYTE, INT, WORD, pointer, primitive, trailing_zeros

_WIDTH = 32


@primitive(types.int64, 3)
def equal_bits(context: Any, builder: Any, array: Any, at: Any, byte: Any) -> Any:
    """A word whose bit i says whether byte `at + i` is `byte`."""
    vector = ir.VectorType(BYTE, _WIDTH)
    block = builder.load(pointer(context, builder, array, at, WORD(_WIDTH), vector), align=1)
    first = builder.insert_element(ir.Constant(vector, None), builder.trunc(byte, BYTE), INT(0))
    wanted = builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(INT, _WIDTH), None))
    return builder.zext(builder.bitcast(builder.icmp_signed("==", block, wanted), ir.IntType(_WIDTH)), WORD)


@helper
def find_any(buffer: U8, at: int, end: int, a: int, b: int, c: int) -> int:
    """The offset of the first of three bytes from `at` on, or `end`. The buffer ends in `SLACK`."""
    while at < end:
        found = equal_bits(buffer, at, a) | equal_bits(buffer, at, b) | equal_bits(buffer, at, c)
        if found:
            return min(at + trailing_zeros(found), end)
        at += _WIDTH
    return end
