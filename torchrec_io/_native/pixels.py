"""Vector instructions for resizing images, as primitives for kernels."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .memory import BYTE, INT, WORD, pointer, primitive

RUN, TILE = 32, 16  # The bytes that are blended at once, and the side of a square that is transposed at once.
_SHORT = ir.IntType(16)


def _blender(lanes: int, bits: int) -> Any:
    """Sums have `bits` bits. 16 are quicker than 32, but then each term is cut to 1/256 of a level."""

    @primitive(types.void, 8)
    def blend(context: Any, builder: Any, *arguments: Any) -> None:
        """blend(out, to, values, at, stride, weights, first, taps): the rounded, weighted sum of `taps` runs."""
        out, to, values, at, stride, weights, first, taps = arguments
        run, sums, wide = (ir.VectorType(ir.IntType(size), lanes) for size in (8, bits, 32))
        fraction = bits // 2
        half = 130 << (fraction - 8)  # A little more makes up for what is cut off, so that a tie rounds up.
        total = cgutils.alloca_once_value(builder, sums([half] * lanes))
        with cgutils.for_range(builder, taps) as loop:
            place = builder.add(at, builder.mul(loop.index, stride))
            row = builder.load(pointer(context, builder, values, place, WORD(lanes), run), align=1)
            place = builder.add(first, builder.mul(loop.index, WORD(4)))
            weight = builder.load(pointer(context, builder, weights, place, WORD(2), _SHORT), align=1)
            weight = builder.insert_element(ir.VectorType(_SHORT, lanes)(None), weight, INT(0))
            weight = builder.zext(builder.shuffle_vector(weight, weight, wide(None)), wide)
            if bits == 16:  # The high half of a product is one instruction.
                row = builder.zext(builder.shl(builder.zext(row, sums), sums([8] * lanes)), wide)
                term = builder.trunc(builder.lshr(builder.mul(row, weight), wide([16] * lanes)), sums)
            else:
                term = builder.mul(builder.zext(row, wide), weight)
            builder.store(builder.add(builder.load(total), term), total)
        result = builder.trunc(builder.lshr(builder.load(total), sums([fraction] * lanes)), run)
        builder.store(result, pointer(context, builder, out, to, WORD(lanes), run), 1)

    return blend


blend_few, blend_many, blend_byte = _blender(RUN, 16), _blender(RUN, 32), _blender(1, 32)


@primitive(types.void, 6)
def transpose_tile(context: Any, builder: Any, out: Any, to: Any, down: Any, values: Any, at: Any, stride: Any) -> None:
    """Interleaving the upper rows with the lower ones four times transposes a square of 16."""
    half = TILE // 2

    def row(array: Any, first: Any, apart: Any, number: int) -> Any:
        place = builder.add(first, builder.mul(apart, WORD(number)))
        return pointer(context, builder, array, place, WORD(TILE), ir.VectorType(BYTE, TILE))

    masks = [ir.VectorType(INT, TILE)([start + i // 2 + i % 2 * TILE for i in range(TILE)]) for start in (0, half)]
    rows = [builder.load(row(values, at, stride, number), align=1) for number in range(TILE)]
    for _ in range(4):
        rows = [builder.shuffle_vector(rows[i], rows[i + half], mask) for i in range(half) for mask in masks]
    for number, result in enumerate(rows):
        builder.store(result, row(out, to, down, number), 1)
