"""Checks on the numbers that users pass."""

from __future__ import annotations

import operator
from typing import Any


def whole_number(value: Any, name: str, least: int | None = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}")
    return operator.index(value)
