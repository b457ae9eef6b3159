"""Unaligned loads, stores and copies on byte arrays, and bit tricks, for use in kernels.

Offsets are in bytes and words are little-endian. With NUMBA_BOUNDSCHECK=1 every access is checked.
"""

from __future__ import annotations

import platform
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .jit import I64, U8, I64Out, U8Out, helper

SLACK = 80
"""Spare bytes that end every buffer given to a parser, so that a wide load at the last byte stays inside it."""

BYTE, INT, WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_DATA = object.__basicsize__  # A NumPy array's first field, fixed by its ABI, is the address of its data.
_BYTES = types.Array(types.uint8, 1, "C")


def primitive(result: Any, arity: int) -> Callable[[Callable[..., Any]], Any]:
    """Define an intrinsic from `emit(context, builder, *arguments)`. Integer arguments arrive as int64."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            arguments = [
                context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
                for kind, value in zip(signature.args, values)
            ]
            return emit(context, builder, *arguments) or context.get_dummy_value()

        def typed(*kinds: Any) -> Any:
            return result(*(kind if isinstance(kind, types.Array) else types.int64 for kind in kinds)), generate

        forms: dict[int, Any] = {
            0: lambda context: typed(),
            1: lambda context, a: typed(a),
            2: lambda context, a, b: typed(a, b),
            3: lambda context, a, b, c: typed(a, b, c),
            5: lambda context, a, b, c, d, e: typed(a, b, c, d, e),
            6: lambda context, a, b, c, d, e, f: typed(a, b, c, d, e, f),
            8: lambda context, a, b, c, d, e, f, g, h: typed(a, b, c, d, e, f, g, h),
        }
        forms[arity].__name__ = emit.__name__
        return intrinsic(forms[arity])

    return define


def pointer(context: Any, builder: Any, array: Any, at: Any, size: Any, item: Any = BYTE) -> Any:
    if numba.config.BOUNDSCHECK:
        limit = builder.add(builder.mul(array.nitems, array.itemsize), WORD(1))
        for value in (at, size, builder.add(at, size)):
            cgutils.do_boundscheck(context, builder, value, limit)
    return builder.bitcast(builder.gep(builder.bitcast(array.data, BYTE.as_pointer()), [at]), item.as_pointer())


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call one of LLVM's intrinsics."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)


def _loader(bits: int) -> Any:
    @primitive(types.int64, 2)
    def load(context: Any, builder: Any, array: Any, at: Any) -> Any:
        value = builder.load(pointer(context, builder, array, at, WORD(bits // 8), ir.IntType(bits)), align=1)
        return builder.zext(value, WORD)

    return load


def _storer(bits: int) -> Any:
    @primitive(types.void, 3)
    def store(context: Any, builder: Any, array: Any, at: Any, value: Any) -> None:
        item = ir.IntType(bits)
        builder.store(builder.trunc(value, item), pointer(context, builder, array, at, WORD(bits // 8), item), 1)

    return store


load8, load16, load32, load64 = map(_loader, (8, 16, 32, 64))
store8, store32, store64 = map(_storer, (8, 32, 64))


@helper
def item(array: I64, index: int) -> int:
    """`array[index]` without numba's test for a negative index, which shows in the hottest loops."""
    return load64(array, 8 * index)


@helper
def set_item(array: I64Out, index: int, value: int) -> None:
    store64(array, 8 * index, value)


@primitive(types.void, 5)
def copy(context: Any, builder: Any, target: Any, to: Any, source: Any, at: Any, size: Any) -> None:
    """copy(target, to, source, at, size)"""
    pointers = pointer(context, builder, target, to, size), pointer(context, builder, source, at, size)
    cgutils.raw_memcpy(builder, *pointers, size, 1)


@helper
def copy_inline(target: U8Out, to: int, source: U8, at: int, size: int) -> None:
    """`copy` without a call, for 64 bytes up to a few hundred."""
    for offset in range(0, size - 64, 64):
        copy(target, to + offset, source, at + offset, 64)
    copy(target, to + size - 64, source, at + size - 64, 64)


@primitive(types.void, 5)
def _stream_words(context: Any, builder: Any, target: Any, to: Any, source: Any, at: Any, size: Any) -> None:
    """Copy 16 bytes to an address that is a multiple of 16."""
    pair = ir.VectorType(WORD, 2)
    value = builder.load(pointer(context, builder, source, at, size, pair), align=1)
    store = builder.store(value, pointer(context, builder, target, to, size, pair), 16)
    store.set_metadata("nontemporal", builder.module.add_metadata([INT(1)]))


@helper
def stream(target: U8Out, to: int, source: U8, at: int, size: int) -> None:
    """`copy` past the cache, which is twice as quick if the target is not in it. The kernel must end with `fence`."""
    head = min(-address(target, to, 0) & 15, size)
    if head:
        copy(target, to, source, at, head)
    while head + 64 <= size:
        for offset in range(4):
            _stream_words(target, to + head + 16 * offset, source, at + head + 16 * offset, 16)
        head += 64
    while head + 16 <= size:
        _stream_words(target, to + head, source, at + head, 16)
        head += 16
    if head < size:
        copy(target, to + head, source, at + head, size - head)


_ZEROS = np.zeros(1024, np.uint8)


@helper
def stream_zeros(target: U8Out, to: int, size: int) -> None:
    stop = to + size
    while to < stop:
        size = min(stop - to, len(_ZEROS) - (address(target, to, 0) & 63))
        stream(target, to, _ZEROS, 0, size)
        to += size


@primitive(types.void, 0)
def fence(context: Any, builder: Any) -> None:
    """Let other threads see what `stream` has stored."""
    if platform.machine() in ("x86_64", "AMD64"):  # There a plain fence may be a locked instruction.
        call_llvm(builder, "x86.sse.sfence", ir.VoidType())
    else:
        builder.fence("seq_cst")


@primitive(types.void, 3)
def clear(context: Any, builder: Any, target: Any, at: Any, size: Any) -> None:
    cgutils.memset(builder, pointer(context, builder, target, at, size), size, 0)


@primitive(types.int64, 2)
def high_bits(context: Any, builder: Any, array: Any, at: Any) -> Any:
    """A word whose bit i is the top bit of byte `at + i`, for 64 bytes."""
    vector = ir.VectorType(BYTE, 64)
    block = builder.load(pointer(context, builder, array, at, WORD(64), vector), align=1)
    return builder.bitcast(builder.icmp_signed("<", block, ir.Constant(vector, None)), WORD)


@primitive(types.int64, 3)
def address(context: Any, builder: Any, array: Any, at: Any, size: Any) -> Any:
    """The address of `size` bytes of an array, to pass to a C function."""
    return builder.ptrtoint(pointer(context, builder, array, at, size), WORD)


@primitive(_BYTES, 2)
def bytes_at(context: Any, builder: Any, start: Any, size: Any) -> Any:
    """A byte array over memory that the caller keeps alive."""
    return _byte_array(context, builder, builder.inttoptr(start, BYTE.as_pointer()), size)


def _byte_array(context: Any, builder: Any, data: Any, size: Any) -> Any:
    array = context.make_array(_BYTES)(context, builder)
    context.populate_array(array, data=data, shape=[size], strides=[WORD(1)], itemsize=WORD(1), meminfo=None)
    return array._getvalue()


def named_array(name: str, array: np.ndarray) -> Any:
    """A function by which compiled code gets the bytes of a global array. Numba itself would freeze a copy."""
    llvmlite.binding.add_symbol(name, address_of(array))

    @primitive(_BYTES, 0)
    def get(context: Any, builder: Any) -> Any:
        symbol = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, BYTE, name)
        return _byte_array(context, builder, symbol, WORD(array.nbytes))

    return get


@primitive(types.void, 1)
def prefetch(context: Any, builder: Any, start: Any) -> None:
    """Ask for a cache line. Any address is safe."""
    call_llvm(builder, "prefetch.p0", ir.VoidType(), builder.inttoptr(start, BYTE.as_pointer()), INT(0), INT(2), INT(1))


@helper
def prefetch_range(start: int, stop: int) -> None:
    """Ask for the first KiB of a range of addresses. The processor follows on from there by itself."""
    for line in range(start & -64, min(stop, start + 1024), 64):
        prefetch(line)


@primitive(types.int64, 2)
def shift_right(context: Any, builder: Any, word: Any, bits: Any) -> Any:
    """A shift that brings in zeros."""
    return builder.lshr(word, bits)


@primitive(types.int64, 2)
def multiply(context: Any, builder: Any, a: Any, b: Any) -> Any:
    """A product that wraps around."""
    return builder.mul(a, b)


@primitive(types.int64, 1)
def trailing_zeros(context: Any, builder: Any, word: Any) -> Any:
    return builder.cttz(word, ir.IntType(1)(0))


@primitive(types.int64, 1)
def leading_zeros(context: Any, builder: Any, word: Any) -> Any:
    return builder.ctlz(word, ir.IntType(1)(0))


@primitive(types.int64, 1)
def count_ones(context: Any, builder: Any, word: Any) -> Any:
    return builder.ctpop(word)


@primitive(types.int64, 1)
def drop_lowest_one(context: Any, builder: Any, word: Any) -> Any:
    return builder.and_(word, builder.sub(word, WORD(1)))


@primitive(types.int64, 1)
def swap_bytes(context: Any, builder: Any, word: Any) -> Any:
    return builder.bswap(word)


def c_function(name: str, arity: int, result: Any = types.int64) -> Any:
    """A function of libc or the interpreter whose arguments are all integers or addresses."""
    return types.ExternalFunction(name, result(*[types.int64] * arity))


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The bytes of an array; a view if it is contiguous."""
    return array.ravel().view(np.uint8)


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


@helper
def data_of(array_id: int) -> int:
    """`address_of` in a kernel, given the `id` of an array that the caller keeps alive. That costs Python far less."""
    return load64(bytes_at(array_id, _DATA + 8), _DATA)


def with_slack(*parts: Any) -> np.ndarray:
    """The parts joined into a buffer that a parser may be given."""
    return np.frombuffer(b"".join([*parts, bytes(SLACK)]), np.uint8)


# glibc returns a freed block to the system unless it has seen a larger one freed, and then every batch pays to fault
# its pages in again. Freeing one untouched block just under its 32 MiB ceiling makes it keep them.
np.empty(31 << 20, np.uint8)
