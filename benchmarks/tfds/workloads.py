"""What the TFDS suite reads. Every contender imports this, so it needs only NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

IMAGE, RESIZED, PHOTO_BATCH = "steps/observation/image", 224, 64


class Robot(NamedTuple):
    """Episodes of 20 to 60 steps, with the features of Open X-Embodiment's Bridge data. `side` is 0 for no camera."""

    episodes: int
    side: int
    window: int
    batch: int


ROBOTS = {"rlds": Robot(400, 64, 2, 256), "rlds_256": Robot(80, 256, 2, 64), "rlds_state": Robot(1000, 0, 16, 256)}


def tally_windows(name: str) -> Callable[[Any], tuple[int, float]]:
    """JPEG decoders round differently, so pixels are not summed."""
    robot = ROBOTS[name]

    def tally(batch: Any) -> tuple[int, float]:
        assert not robot.side or tuple(batch[IMAGE].shape[1:]) == (robot.window, robot.side, robot.side, 3)
        return len(batch["steps/action"]), float(batch["steps/action"].sum())

    return tally


def tally_photos(batch: Any) -> tuple[int, float]:
    assert tuple(batch["image"].shape[1:]) == (RESIZED, RESIZED, 3)
    return len(batch["label"]), float(batch["label"].sum())
