"""Plain data from a pickle, without `pickle`: nothing that the file names is imported or called."""

from __future__ import annotations

import io
import pickletools
import re
from typing import Any

import numpy as np

_VALUES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_KNOWN = re.compile(
    r"numpy (ndarray|dtype)|numpy\._?core\.(multiarray (_reconstruct|scalar)|numeric _frombuffer)|_codecs encode"
)
_MAX_OPERATIONS = 5_000_000


class _Name(str):
    """A function or class that the pickle refers to."""


class _Call:
    """A call that the pickle asks for, and that is only noted."""

    def __init__(self, name: _Name, arguments: tuple[Any, ...]) -> None:
        self.name, self.arguments, self.state = name, arguments, None


def read_pickled_dict(data: bytes) -> dict[str, Any]:
    """A dict of numbers, strings, integer arrays and lists of those. Raises `ValueError` for anything else.

    Keys become `str`. Other strings of Python 2 are `bytes`.
    """
    try:
        found = _run(data)
        return {_text(key): [*map(_value, item)] if type(item) is list else _value(item) for key, item in found.items()}
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"it is damaged, or no dict of arrays and lists ({error})") from None


def _run(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop_from(start: int) -> list[Any]:
        items, stack[start:] = stack[start:], []
        return items

    for count, (opcode, argument, _) in enumerate(pickletools.genops(io.BytesIO(data))):
        given: Any = argument
        match opcode.name:
            case _ if count > _MAX_OPERATIONS:
                raise ValueError(f"it has over {_MAX_OPERATIONS} operations")
            case name if name in _VALUES:
                stack.append(given)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                stack.append(given.encode("latin-1"))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if given is None else given] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[given])
            case "MARK":
                marks.append(len(stack))
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if opcode.name == "EMPTY_LIST" else {})
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop_from(marks.pop() if opcode.name == "TUPLE" else -int(opcode.name[-1]))))
            case "APPEND" | "APPENDS":
                items = pop_from(marks.pop() if opcode.name == "APPENDS" else -1)
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = pop_from(marks.pop() if opcode.name == "SETITEMS" else -2)
                dict.update(stack[-1], zip(map(_text, items[::2]), items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                spelled = given or " ".join(pop_from(-2))
                if not _KNOWN.fullmatch(spelled):
                    raise ValueError(
                        f"it refers to {spelled.replace(' ', '.')!r:.80}, and code is never run from a file"
                    )
                stack.append(_Name(spelled.rpartition(" ")[2]))
            case "REDUCE":
                function, arguments = pop_from(-2)
                stack.append(_Call(function, arguments))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case name:
                raise ValueError(f"it has the operation {name}, which arrays and lists do not need")
    return stack.pop()


def _bytes(item: Any) -> Any:
    """Protocol 2 of Python 3 spells bytes as a call that encodes a `str`."""
    return item.arguments[0].encode("latin-1") if type(item) is _Call and item.name == "encode" else item


def _text(item: Any) -> str:
    return item if type(item) is str else _bytes(item).decode()


def _dtype(call: _Call) -> np.dtype:
    code, order = _text(call.arguments[0]), _text(call.state[1])  # type: ignore[index]
    if not re.fullmatch("[<>|=][iu][1248]", order + code):
        raise ValueError(f"it has an array of {code!r:.20}, and only integers are read")
    return np.dtype(order + code)


def _value(item: Any) -> Any:
    item = _bytes(item)
    if type(item) is not _Call:
        if not isinstance(item, int | float | str | bytes | None):
            raise TypeError(f"it has a nested {type(item).__name__}")
        return item
    if item.name == "scalar":
        return np.frombuffer(_bytes(item.arguments[1]), _dtype(item.arguments[0])).item()
    if item.name == "_frombuffer":
        data, dtype, shape, order = item.arguments
    else:
        shape, dtype, is_fortran, data = item.state[-4:]  # type: ignore[index]
        order = "F" if is_fortran else "C"
    return np.frombuffer(_bytes(data), _dtype(dtype)).reshape(shape, order=order)
