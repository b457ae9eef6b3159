"""The global random generators of torch, NumPy and Python."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def kept_generators() -> Iterator[None]:
    """Puts them back as they were."""
    import torch  # Not at the top, since the command line does without it.

    states = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def seed_generators(*numbers: int) -> None:
    """Give each a stream of its own. Torch's generators on other devices are left alone."""
    import torch

    words = np.random.SeedSequence(numbers).generate_state(6)
    torch.default_generator.manual_seed(int(words[:2].view(np.uint64)[0]))
    np.random.seed(words[2:4])
    random.seed(words[4:].tobytes())
