"""Decoding 64 bytes of varints at once, on processors with AVX-512 VBMI2."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .compiler import cpu_has
from .memory import BYTE, INT, WORD, call_llvm, pointer, primitive

AVAILABLE = cpu_has("avx512vbmi") and cpu_has("avx512vbmi2")

_BIT = ir.IntType(1)
_BYTES, _SHORTS, _INTS, _WORDS = (ir.VectorType(ir.IntType(bits), 512 // bits) for bits in (8, 16, 32, 64))


def _vector(kind: Any, pattern: Iterable[int]) -> Any:
    values = list(pattern)
    return kind(values * (kind.count // len(values)))


@primitive(types.void, 5)
def store_varints(context: Any, builder: Any, buffer: Any, at: Any, ends: Any, out: Any, to: Any) -> None:
    """store_varints(buffer, at, ends, out, to): store as int64 the varints whose last bytes are the bits of `ends`.

    The first starts at `at`, and none has more than eight bytes.
    """
    if not AVAILABLE:
        return
    data = builder.load(pointer(context, builder, buffer, at, WORD(64), _BYTES), align=1)
    firsts = builder.bitcast(builder.or_(builder.shl(ends, WORD(1)), WORD(1)), ir.VectorType(_BIT, 64))
    starts = call_llvm(builder, "x86.avx512.mask.compress.v64i8", _BYTES, _vector(_BYTES, range(64)), data, firsts)
    count = builder.ctpop(ends)
    target = pointer(context, builder, out, to, builder.shl(count, WORD(3)), _WORDS)
    wanted = builder.lshr(WORD(-1), builder.sub(WORD(64), count))

    def eight(first: int) -> None:
        own_starts = builder.shuffle_vector(starts, starts, ir.VectorType(INT, 64)([first + i // 8 for i in range(64)]))
        places = builder.add(own_starts, _vector(_BYTES, range(8)))
        words = builder.bitcast(call_llvm(builder, "x86.avx512.permvar.qi.512", _BYTES, data, places), _WORDS)
        lanes = builder.bitcast(builder.trunc(builder.lshr(wanted, WORD(first)), BYTE), ir.VectorType(_BIT, 8))
        place = builder.gep(target, [WORD(first // 8)])
        call_llvm(builder, "masked.store.v8i64.p0", ir.VoidType(), _values(builder, words), place, INT(1), lanes)

    for first in range(0, 32, 8):  # Deciding by the count each time would be mispredicted too often.
        eight(first)
    with cgutils.if_unlikely(builder, builder.icmp_signed(">", count, WORD(32))):
        for first in range(32, 64, 8):
            eight(first)


def _values(builder: Any, words: Any) -> Any:
    """The varint that each word starts with."""
    low_bits = _vector(_WORDS, [0x7F7F7F7F7F7F7F7F])
    lasts = builder.not_(builder.or_(words, low_bits))
    kept = builder.xor(lasts, builder.sub(lasts, _vector(_WORDS, [1])))
    digits = builder.bitcast(builder.and_(builder.and_(words, low_bits), kept), _BYTES)
    pairs = call_llvm(builder, "x86.avx512.pmaddubs.w.512", _SHORTS, _vector(_BYTES, [1, 128]), digits)
    fours = call_llvm(builder, "x86.avx512.pmaddw.d.512", _INTS, pairs, _vector(_SHORTS, [1, 1 << 14]))
    fours = builder.bitcast(fours, _WORDS)
    high = builder.and_(builder.lshr(fours, _vector(_WORDS, [4])), _vector(_WORDS, [-1 << 28]))
    return builder.or_(builder.and_(fours, _vector(_WORDS, [(1 << 28) - 1])), high)
