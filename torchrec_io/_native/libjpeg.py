"""Telling libjpeg's complaints apart. simplejpeg raises `ValueError` for all of them, and keeps only their wording."""

import re

_LOST_PIXELS = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)


def lost_pixels(error: ValueError) -> bool:
    """Whether a lenient decoder would have to make up pixels. Other complaints, such as of stray bytes, do no harm."""
    return bool(_LOST_PIXELS.search(str(error)))
