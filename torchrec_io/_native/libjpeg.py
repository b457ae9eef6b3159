"""What we know of libjpeg. simplejpeg raises `ValueError` for all its complaints, and keeps only their wording."""

from __future__ import annotations

import re

START, END = b"\xff\xd8", b"\xff\xd9"

_LOST_PIXELS = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_SEQUENTIAL, _SCAN = (0xC0, 0xC1), 0xDA


def lost_pixels(error: Exception) -> bool:
    """Whether a lenient decoder would have to make up pixels. Other complaints, such as of stray bytes, do no harm."""
    return bool(_LOST_PIXELS.search(str(error)))


def lacks_end(error: Exception) -> bool:
    return "Premature end of JPEG file" in str(error)


def has_spare_bytes(error: Exception) -> bool:
    """Unless it is about the header, this complaint comes after all the pixels have been written."""
    return "extraneous bytes" in str(error)


def with_height(file: bytes | bytearray | memoryview, height: int) -> bytearray | None:
    """A copy of a sequential JPEG file that claims fewer rows, so that the others are not decoded."""
    at = 2
    while at + 9 < len(file) and file[at] == 0xFF and file[at + 1] not in (_SCAN, 0xFF):
        if file[at + 1] in _SEQUENTIAL and file[at + 9] <= 3:  # simplejpeg converts CMYK only if nothing is spare.
            shorter = bytearray(file)
            shorter[at + 5 : at + 7] = height.to_bytes(2, "big")
            return shorter
        at += 2 + (file[at + 2] << 8 | file[at + 3])
    return None
