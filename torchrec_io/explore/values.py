"""Short forms of values, whose cost does not grow with the value."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..columns.values import as_array, is_tensor
from ..features import Feature
from .pictures import image_format, image_size
from .sounds import sound_format
from .tables import byte_size, clipped, counted

_MOST_MESSAGE_BYTES = 4 << 20
_MOST_MESSAGE_DEPTH = 6
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


def type_of(feature: Feature) -> str:
    """Such as `float32[?, 80] raw`."""
    if isinstance(feature.shape, str):
        shape = f"[{feature.shape!r}]"
    else:
        shape = f"[{', '.join('?' if n is None else str(n) for n in feature.shape)}]" if feature.shape else ""
    return " ".join(filter(None, [feature.dtype + shape, feature.encoding, "optional" if feature.optional else ""]))


def as_numbers(value: Any) -> np.ndarray | None:
    """A number, an array or a tensor as a NumPy array of numbers."""
    if is_tensor(value):
        value = as_array(value)
    if isinstance(value, str | bytes) or not (hasattr(value, "__array__") or isinstance(value, int | float | complex)):
        return None
    array = np.asarray(value)
    return array if array.dtype.kind in "biufc" else None


def short(value: Any, width: int) -> str:
    """`value` in about `width` characters."""
    if isinstance(value, bytes):
        return _bytes(value, width)
    if isinstance(value, str):
        return _text(value, width, counted(len(value), "character"))
    if isinstance(value, Mapping):
        return "{" + _joined((f"{key}: {short(item, width // 2)}" for key, item in value.items()), width - 2) + "}"
    array = as_numbers(value)
    if array is not None and not array.ndim:
        return number(array[()])
    if array is not None:
        return _listed(map(number, array.flat), min(width, 100), "×".join(map(str, array.shape)))
    if isinstance(value, list | tuple | np.ndarray):
        return _listed((short(item, max(width - 10, 24)) for item in value), width, str(len(value)))
    return clipped(reprlib.repr(value), width)


def number(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float | complex | np.inexact) else str(value)


def _joined(items: Iterable[str], width: int) -> str:
    shown: list[str] = []
    for item in items:
        width -= len(item) + 2
        if width < 0 and shown:
            return ", ".join([*shown, "…"])
        shown.append(item)
    return ", ".join(shown)


def _listed(items: Iterable[str], width: int, size: str) -> str:
    inside = _joined(items, width - len(size) - 6)
    return f"[{inside}] ({size})" if inside.endswith("…") or "×" in size else f"[{inside}]"


def _text(text: str, width: int, size: str) -> str:
    if len(text) + 2 <= width:
        return repr(text)
    return f"{text[: max(width - len(size) - 6, 8)] + '…'!r} ({size})"


def _bytes(value: bytes, width: int, depth: int = 0) -> str:
    size = byte_size(len(value))
    if kind := image_format(value):
        return ", ".join(filter(None, [f"{kind} image", image_size(value), size]))
    if kind := sound_format(value):
        return f"{kind} audio, {size}"
    text = value[:1024].decode(errors="replace")[:250]
    is_text = "\ufffd" not in text and all(c.isprintable() or c.isspace() for c in text)
    # A message often starts with the byte of a line feed, and may be printable throughout.
    if (not is_text or text.startswith("\n")) and (fields := _message(value, width, depth)):
        return fields
    if is_text:
        return "b" * (not depth) + _text(text, min(width, 250), size)
    start = value[: min(max((width - len(size) - 4) // 3, 2), 8)]
    return f"{start.hex(' ')}{' …' * (len(start) < len(value))} ({size})"


def _message(value: bytes, width: int, depth: int) -> str | None:
    """The fields by number, if the bytes are a protobuf message of any type."""
    from google.protobuf import empty_pb2, message, unknown_fields

    if len(value) > _MOST_MESSAGE_BYTES or depth > _MOST_MESSAGE_DEPTH:
        return None
    try:
        found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(value))
    except message.DecodeError:
        return None
    fields = list(itertools.islice(found, width))  # type: ignore[call-overload]
    numbers = [field.field_number for field in fields]
    # Arrays of numbers can parse by chance. Serialisers write fields in order, and no longer write groups.
    if not fields or numbers != sorted(numbers) or numbers[-1] > 5000 or any(f.wire_type == 3 for f in fields):
        return None
    shown: list[str] = []
    for field in fields:
        if width < 12 and shown:
            return f"{{{', '.join(shown)}, …}}"
        shown.append(f"{field.field_number}: {_field(field, max(width - 8, 24), depth + 1)}")
        width -= len(shown[-1]) + 2
    return f"{{{', '.join(shown)}}}"


def _field(field: Any, width: int, depth: int) -> str:
    if field.wire_type == _BYTES:
        return _bytes(field.data, width, depth)
    stored, meant = {_VARINT: ("u8", "i8"), _FIXED64: ("u8", "f8"), _FIXED32: ("u4", "f4")}[field.wire_type]
    return str(np.array(field.data, stored).view(meant)[()])
