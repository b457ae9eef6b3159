"""Lists of `bytes` or of `str` as BytesList messages, with no Python for each string."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from ..._native.jit import I64Out, U8Out, gil_kernel
from ..._native.memory import SLACK, address, bytes_at, c_function, copy
from ..._native.wire import FIELD_1, write_field

_list_size = c_function("PyList_Size", 1)
_list_item = c_function("PyList_GetItem", 2)
_bytes_of = c_function("PyBytes_AsStringAndSize", 3, types.int32)
_encoded = c_function("PyUnicode_AsUTF8String", 1)
_release = c_function("Py_DecRef", 1, types.void)
_clear_error = c_function("PyErr_Clear", 0, types.void)

_USUAL_SIZE, _MOST_GUESSED, _FRAMING = 1024, 32 << 20, 8


def bytes_lists(rows: list[Any]) -> tuple[np.ndarray, np.ndarray] | None:
    """A message for each row, end to end, and their offsets. None unless each is a list that has only such strings.

    The first string decides which kind they all must be.
    """
    offsets, size = np.empty(len(rows) + 3, np.int64), min(_USUAL_SIZE * len(rows), _MOST_GUESSED)
    is_text = isinstance(rows[0][0], str)
    while (needed := _write(id(rows), is_text, out := np.empty(size + SLACK, np.uint8), offsets)) > size:
        size = needed + _FRAMING
    return None if needed < 0 else (out[:needed], offsets[:-2])


@gil_kernel
def _write(rows: int, is_text: bool, out: U8Out, offsets: I64Out) -> int:
    """Returns their size, or -1. If there was no room, that is an upper bound. The last two offsets are scratch."""
    count, to = len(offsets) - 3, 0
    offsets[0] = 0
    for number in range(count):
        row = _list_item(rows, number)
        length = _list_size(row) if row else -1
        for at in range(length):
            value = _encoded(_list_item(row, at)) if is_text else _list_item(row, at)
            if not value or _bytes_of(value, address(offsets, 8 * count + 8, 8), address(offsets, 8 * count + 16, 8)):
                length = -1
                break
            start, size = offsets[count + 1], offsets[count + 2]
            if to + _FRAMING + size > len(out) - SLACK:
                to += _FRAMING
            else:
                to = write_field(out, to, FIELD_1, size)
                copy(out, to, bytes_at(start, size), 0, size)
            to += size
            if is_text:
                _release(value)
        if length <= 0:
            _clear_error()
            return -1
        offsets[number + 1] = to
    return to
