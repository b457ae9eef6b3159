"""Our own path for ordinary PNG files gives what Pillow gives, and leaves every other file to it."""

import io
import struct
import zlib

import numpy as np
import pytest
from made_up import encoded
from PIL import Image

from torchrec_io.columns.codecs.png import decode_ordinary


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(lines, height, width, channels, extra=b""):
    header = struct.pack(">IIBB3x", width, height, 8, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    data = zlib.compress(lines)
    body = chunk(b"IHDR", header) + extra + chunk(b"IDAT", data[:5]) + chunk(b"IDAT", data[5:])
    return b"\x89PNG\r\n\x1a\n" + body + chunk(b"IEND", b"")


def decoded(files, shape):
    out = np.zeros((len(files), *shape), np.uint8)
    offsets = np.arange(len(files) + 1) * out[0].size
    return decode_ordinary(list(map(memoryview, files)), [shape] * len(files), out.reshape(-1), offsets), out


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 5, 1), (6, 1, 2), (9, 40, 3), (5, 6, 4)])
def test_every_filter_in_every_line(shape):
    rng, files = np.random.default_rng(0), []
    for number in range(40):
        lines = rng.integers(0, 256 if number % 2 else 3, (shape[0], 1 + shape[1] * shape[2]), np.uint8)
        lines[:, 0] = rng.integers(0, 5, shape[0])
        files.append(png(lines.tobytes(), *shape, chunk(b"gAMA", bytes(4))))
    rest, out = decoded(files, shape)
    assert rest == [] and np.array_equal(out, [np.reshape(Image.open(io.BytesIO(f)), shape) for f in files])


def test_unusual_and_damaged_files_are_left():
    pixels, lines = np.arange(12, dtype=np.uint8).reshape(2, 2, 3), bytes(14)
    sound = encoded(pixels)
    others = [encoded(pixels, "JPEG"), encoded(pixels[:1]), png(lines, 2, 2, 3, chunk(b"tRNS", bytes(6)))]
    others += [png(wrong, 2, 2, 3) for wrong in (lines[1:], lines + b"\0", b"\5" + lines[1:])]
    others += [sound[:size] for size in range(len(sound))]
    others += [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(len(sound))]
    rest, out = decoded([*others, sound], (2, 2, 3))
    assert rest == list(range(len(others))) and np.array_equal(out[-1], pixels)
