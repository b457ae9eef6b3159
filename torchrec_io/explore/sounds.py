"""Recognising sound files among values, and making players for them."""

from __future__ import annotations

import base64
import re
from typing import Any

from .tables import Markup, byte_size, faint, lines

_STARTS = {"WAV": rb"RIFF....WAVE", "FLAC": rb"fLaC[\x00\x80]"}
_MOST_BYTES = 320_000


def sound_format(data: bytes) -> str | None:
    return next((name for name, start in _STARTS.items() if re.match(start, data, re.DOTALL)), None)


def player(value: Any) -> Markup:
    """An `audio` tag for a sound file, or for the first of a list. Browsers play the start of a file that is cut."""
    data = value[0] if isinstance(value, list) and value else value
    if not isinstance(data, bytes) or not (kind := sound_format(data)):
        return Markup()
    address = f"data:audio/{kind.lower()};base64,{base64.b64encode(data[:_MOST_BYTES]).decode()}"
    tag = Markup(f'<audio controls style="width:240px;height:32px" src="{address}"></audio>')
    return lines(tag, faint(f"plays the first {byte_size(_MOST_BYTES)}") if len(data) > _MOST_BYTES else "")
