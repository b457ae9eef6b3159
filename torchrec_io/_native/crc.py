"""CRC-32C: inside kernels for short values, where a call from Python would be most of the work, and else by library."""

from __future__ import annotations

from typing import Any

import numpy as np
from crc32c import crc32c as _by_library
from llvmlite import ir
from numba import types
from numba.core import cgutils

from .compiler import cpu_has
from .jit import U8, helper
from .memory import BYTE, INT, WORD, address, call_llvm, load8, load64, pointer, prefetch, primitive, shift_right

_LANE = 256  # The instruction takes three cycles but starts every cycle, so four lanes of this size run side by side.


def _tables() -> tuple[np.ndarray, np.ndarray]:
    """The table that takes in one byte, and the four that move a CRC past a lane of zeros."""
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * np.uint32(0x82F63B78)
    skip = np.concatenate([np.arange(256, dtype=np.uint32) << shift for shift in (0, 8, 16, 24)])
    for _ in range(_LANE):
        skip = table[skip & 255] ^ (skip >> 8)
    return table, skip


_TABLE, _SKIP = _tables()


def _instruction(name: str, state_bits: int, data_bits: int) -> Any:
    state, data = ir.IntType(state_bits), ir.IntType(data_bits)

    @primitive(types.int64, 2)
    def step(context: Any, builder: Any, crc: Any, value: Any) -> Any:
        result = call_llvm(builder, name, state, builder.trunc(crc, state), builder.trunc(value, data))
        return builder.zext(result, crc.type)

    return step


@helper
def _byte_by_table(crc: int, byte: int) -> int:
    return _TABLE[(crc ^ byte) & 255] ^ (crc >> 8)


@helper
def _word_by_table(crc: int, word: int) -> int:
    for shift in range(0, 64, 8):
        crc = _byte_by_table(crc, shift_right(word, shift))
    return crc


if cpu_has("crc32"):
    _byte, _word = _instruction("x86.sse42.crc32.32.8", 32, 8), _instruction("x86.sse42.crc32.64.64", 64, 64)
elif cpu_has("crc"):
    _byte, _word = _instruction("aarch64.crc32cb", 32, 32), _instruction("aarch64.crc32cx", 32, 64)
else:
    _byte, _word = _byte_by_table, _word_by_table

HAS_INSTRUCTION = _word is not _word_by_table
_LONG = 32 << 10 if HAS_INSTRUCTION else 256  # From this size on, the library is the faster.
_WORTH_THE_GIL = 1 << 20  # Winning it back after each shorter value would cost more than holding it.


def fill_long_crcs(buffer: np.ndarray, starts: np.ndarray, stops: np.ndarray, crcs: np.ndarray) -> None:
    """If these values are long, work out the CRCs that are still -1. Short ones are left to the caller's kernel."""
    if len(buffer) >= _LONG * len(crcs) and (stops - starts).sum() >= _LONG * len(crcs):
        rows, data = np.flatnonzero(crcs < 0), buffer.data
        values = (data[start:stop] for start, stop in zip(starts[rows].tolist(), stops[rows].tolist()))
        crcs[rows] = [_by_library(value, gil_release_mode=len(value) >= _WORTH_THE_GIL) for value in values]


_FOLDS = HAS_INSTRUCTION and cpu_has("vpclmulqdq") and cpu_has("avx512bw")


def _power_of_x(exponent: int) -> int:
    value = 1 << 31
    for _ in range(exponent):
        value = value >> 1 ^ (value & 1) * 0x82F63B78
    return value


@primitive(types.int64, 5)
def _folded(context: Any, builder: Any, buffer: Any, at: Any, size: Any, upcoming: Any, first: Any) -> Any:
    """The CRC of more than 64 bytes, which are taken 64 at a time by carry-less products.

    Zeros in front change nothing, so there is no odd end to branch on. `first` has a bit for each byte to invert.
    """
    if not _FOLDS:
        return size
    block, words, bits = ir.VectorType(BYTE, 64), ir.VectorType(WORD, 8), ir.VectorType(ir.IntType(1), 64)
    zeros = builder.and_(builder.neg(size), WORD(63))
    start = builder.gep(pointer(context, builder, buffer, at, size), [builder.neg(zeros)])
    factors = words([_power_of_x(512 + 31), _power_of_x(512 - 33)] * 4)

    def place(offset: Any) -> Any:
        return builder.bitcast(builder.gep(start, [offset]), block.as_pointer())

    def inverted(data: Any, mask: Any) -> Any:
        return builder.xor(data, builder.sext(builder.bitcast(mask, bits), block))

    def fold(before: Any, data: Any) -> Any:
        low, high = (call_llvm(builder, "x86.pclmulqdq.512", words, before, factors, BYTE(half)) for half in (0, 17))
        return builder.xor(builder.xor(low, high), builder.bitcast(data, words))

    used = builder.bitcast(builder.shl(WORD(-1), zeros), bits)
    head = call_llvm(builder, "masked.load.v64i8.p0", block, place(WORD(0)), INT(1), used, block(None))
    head = builder.bitcast(inverted(head, builder.shl(first, zeros)), words)
    spilt = builder.lshr(builder.lshr(first, WORD(1)), builder.sub(WORD(63), zeros))
    state = cgutils.alloca_once_value(builder, fold(head, inverted(builder.load(place(WORD(64)), align=1), spilt)))
    with cgutils.for_range_slice(builder, WORD(128), builder.add(size, zeros), WORD(64)) as (offset, _):
        line = builder.inttoptr(builder.add(upcoming, offset), BYTE.as_pointer())
        call_llvm(builder, "prefetch.p0", ir.VoidType(), line, INT(0), INT(2), INT(1))
        builder.store(fold(builder.load(state), builder.load(place(offset), align=1)), state)
    crc, left = WORD(0), builder.load(state)
    for word in range(8):
        crc = call_llvm(builder, "x86.sse42.crc32.64.64", WORD, crc, builder.extract_element(left, INT(word)))
    return crc


@helper
def _skip_lane(crc: int) -> int:
    low = _SKIP[crc & 255] ^ _SKIP[256 + (crc >> 8 & 255)]
    return np.int64(low ^ _SKIP[512 + (crc >> 16 & 255)] ^ _SKIP[768 + (crc >> 24 & 255)])  # type: ignore[return-value]


@helper
def crc32c(buffer: U8, at: int, end: int) -> int:
    return crc32c_fetching(buffer, at, end, address(buffer, 0, 0) + at + 8 * _LANE)


@helper
def crc32c_fetching(buffer: U8, at: int, end: int, upcoming: int) -> int:
    """The CRC, while as many bytes at the address `upcoming` are fetched into the processor's cache."""
    if _FOLDS and end - at > 64:
        return _folded(buffer, at, end - at, upcoming - 128, 0xF) ^ 0xFFFFFFFF
    crc = 0xFFFFFFFF
    while end - at >= 4 * _LANE:
        a = b = c = d = 0
        for p in range(at, at + _LANE, 8):
            prefetch(upcoming)
            upcoming += 32
            a = _word(a, load64(buffer, p))
            b = _word(b, load64(buffer, p + _LANE))
            c = _word(c, load64(buffer, p + 2 * _LANE))
            d = _word(d, load64(buffer, p + 3 * _LANE))
        crc = _skip_lane(_skip_lane(_skip_lane(_skip_lane(crc) ^ a) ^ b) ^ c) ^ d
        at += 4 * _LANE
    while end - at >= 8:
        crc = _word(crc, load64(buffer, at))
        at += 8
    while at < end:
        crc = _byte(crc, load8(buffer, at))
        at += 1
    return crc ^ 0xFFFFFFFF


@helper
def crc32c_of_word(word: int) -> int:
    return _word(0xFFFFFFFF, word) ^ 0xFFFFFFFF
