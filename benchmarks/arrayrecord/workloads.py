"""What the ArrayRecord suite reads. Every contender imports this, so it needs only the standard library."""

from __future__ import annotations

from typing import Any

BATCH = 256
RECORDS = {"tokens": 40_000, "images": 20_000}
LENGTH, SIDE = 512, 32


def tally(batch: Any) -> tuple[int, float]:
    """PNG is lossless, so pixels must agree too."""
    return len(batch["label"]), float(sum(int(values.sum()) for values in batch.values()))
