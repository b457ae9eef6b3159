"""Ordinary PNG files of eight bits. For a small one, Pillow spends several times as long on parsing as on pixels."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from isal import isal_zlib

from ..._native.jit import I64, U8, U8Out, helper, kernel
from ..._native.memory import copy, load8, store8

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_HARMLESS = frozenset([b"bKGD", b"cHRM", b"gAMA", b"pHYs", b"sRGB", b"tEXt", b"tIME"])
_CHUNK = struct.Struct(">I4s").unpack_from
_CRC = struct.Struct(">I").unpack_from
_SUB, _UP, _AVERAGE, _PAETH = range(1, 5)


def decode_ordinary(files: Sequence[Any], shapes: Sequence[Any], out: np.ndarray, offsets: np.ndarray) -> list[int]:
    """Decode the sound files that are stored in just their shape, each to its offset. Returns the others' rows."""
    if out.itemsize > 1:
        return list(range(len(files)))
    headers = {shape: _header(*shape) for shape in set(shapes)}
    done, parts, rest = list[int](), list[bytes](), list[int]()
    for row, (file, shape) in enumerate(zip(files, shapes)):
        header = headers[shape]
        if header and file[: len(header)] == header and (lines := _filtered(file, len(header), *shape)):
            done += row, *shape
            parts.append(lines)
        else:
            rest.append(row)
    if parts:
        _unfilter(np.frombuffer(b"".join(parts), np.uint8), np.array(done, np.int64), offsets, out)
    return rest


def _header(height: int, width: int, channels: int) -> bytes | None:
    if channels not in _COLOR_TYPES:
        return None
    start = _START + struct.pack(">IIBB3x", width, height, 8, _COLOR_TYPES[channels])
    return start + isal_zlib.crc32(start[12:]).to_bytes(4)


def _filtered(file: Any, at: int, height: int, width: int, channels: int) -> bytes | None:
    """The lines, each after its filter's number, unless anything is unusual or wrong."""
    parts, end, line = list[Any](), len(file) - len(_END), 1 + width * channels
    if file[end:] != _END:
        return None
    while at < end:
        size, kind = _CHUNK(file, at)
        stop = at + 8 + size
        if stop + 4 > end or isal_zlib.crc32(file[at + 4 : stop]) != _CRC(file, stop)[0]:
            return None
        if kind == b"IDAT":
            parts.append(file[at + 8 : stop])
        elif kind not in _HARMLESS:
            return None
        at = stop + 4
    inflater = isal_zlib.decompressobj()
    try:
        lines = inflater.decompress(parts[0] if len(parts) == 1 else b"".join(parts), height * line + 1)
    except isal_zlib.IsalError:  # type: ignore[misc]
        return None
    return lines if inflater.eof and len(lines) == height * line > 0 and max(lines[::line]) <= _PAETH else None


@helper
def _paeth(left: int, above: int, corner: int) -> int:
    to_left, to_above, to_corner = abs(above - corner), abs(left - corner), abs(left + above - 2 * corner)
    # Masks instead of conditions, which compile to branches that cannot be predicted.
    other = above ^ ((above ^ corner) & ((to_corner - to_above) >> 63))
    return left ^ ((left ^ other) & (((to_above - to_left) | (to_corner - to_left)) >> 63))


@kernel
def _unfilter(lines: U8, images: I64, offsets: I64, out: U8Out) -> None:
    """`images` has the row, height, width and channels of each."""
    at = 0
    for image in range(0, len(images), 4):
        to, step = offsets[images[image]], images[image + 3]
        size = images[image + 2] * step
        for y in range(images[image + 1]):
            kind, at, up = load8(lines, at), at + 1, to - size
            if not y:  # What lies outside the image counts as zero.
                kind = 0 if kind == _UP else _SUB if kind == _PAETH else kind
            if not kind:
                copy(out, to, lines, at, size)
            elif kind == _UP:
                for x in range(size):
                    store8(out, to + x, load8(lines, at + x) + load8(out, up + x))
            elif kind == _PAETH:
                for x in range(step):
                    store8(out, to + x, load8(lines, at + x) + load8(out, up + x))
                for x in range(step, size):
                    guess = _paeth(load8(out, to + x - step), load8(out, up + x), load8(out, up + x - step))
                    store8(out, to + x, load8(lines, at + x) + guess)
            else:
                for x in range(size):
                    guess = load8(out, to + x - step) if x >= step else 0
                    if kind == _AVERAGE:
                        guess = (guess + (load8(out, up + x) if y else 0)) >> 1
                    store8(out, to + x, load8(lines, at + x) + guess)
            at, to = at + size, to + size
