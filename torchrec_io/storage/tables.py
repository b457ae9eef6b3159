"""An array for each file, loaded when the file is first reached, that kernels find by address."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._native.memory import address_of
from .._support.machine import usable_cores
from .._support.threads import in_threads

_MOST_THREADS = 8


class Tables:
    """`places` has the address and length of each int64 array, or zeros until it is loaded.

    Thread-safe. Two threads may both load a file's array, and then one of the two is kept.
    """

    def __init__(self, files: int) -> None:
        self.places = np.zeros((files, 2), np.int64)
        self._loaded: dict[int, np.ndarray] = {}

    def of(self, files: np.ndarray, load: Callable[[int], np.ndarray]) -> np.ndarray:
        """The places of these files, whose arrays are loaded now if need be."""

        def keep(file: int) -> None:
            if file not in self._loaded:
                self._loaded.setdefault(file, load(file))
            self.places[file] = address_of(self._loaded[file]), len(self._loaded[file])

        places = self.places.take(files, axis=0)
        if places.all():
            return places
        in_threads(keep, np.unique(files[~places.all(axis=1)]).tolist(), min(usable_cores(), _MOST_THREADS))
        return self.places.take(files, axis=0)
