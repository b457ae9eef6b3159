"""Standard output: strict JSON for scripts, and text that cannot drive a terminal."""

from __future__ import annotations

import base64
import json
import math
import os
import sys
from collections.abc import Iterable
from typing import Any

import click
import numpy as np

from ..errors import printable

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}  # As protobuf spells them in JSON.


def say(*lines: str) -> None:
    """Control characters, and those that the terminal's encoding lacks, are spelled out."""
    click.echo("\n".join(map(printable, lines)).encode(sys.stdout.encoding or "utf-8", "backslashreplace"))


def write_json(values: Iterable[Any], always_base64: bool = False) -> None:
    """Write one line of UTF-8 for each value."""
    lines = (json.dumps(_plain(value, always_base64), ensure_ascii=False, allow_nan=False) for value in values)
    click.echo("".join(f"{_escaped(line)}\n" for line in lines).encode(), nl=False)


def _escaped(line: str) -> str:
    return line if line.isprintable() else "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in line)


def _plain(value: Any, always_base64: bool) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biu":
            return value.tolist()
        if value.dtype.kind == "f":
            # By way of text, a float32 gets its own shortest digits and not those of a float64.
            value = value if value.dtype.itemsize == 8 else value.astype(str).astype(float)
            if np.isfinite(value).all():
                return value.tolist()
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item, always_base64) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, always_base64) for item in value]
    if isinstance(value, complex):
        return _plain({"real": value.real, "imag": value.imag}, always_base64)
    if isinstance(value, float) and not math.isfinite(value):
        return _NOT_FINITE[str(value)]
    return _bytes(value, always_base64) if isinstance(value, bytes) else value


def _bytes(value: bytes, always_base64: bool) -> Any:
    try:
        if not always_base64 and b"\0" not in value:
            return value.decode()
    except UnicodeDecodeError:
        pass
    return {"base64": base64.b64encode(value).decode()}


def near(path: str) -> str:
    """A path below the working directory, from there."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))
