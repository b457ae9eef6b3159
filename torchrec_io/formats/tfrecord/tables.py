"""An array for each file, loaded when the file is first reached, that kernels find by address."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..._native.memory import address_of
from ..._support.machine import usable_cores
from ...storage.parallel import in_threads

_MOST_THREADS = 8


class Tables:
    """Thread-safe. Two threads may both load a file's array, and then one of the two is kept."""

    def __init__(self, files: int) -> None:
        self._places = np.zeros((files, 2), np.int64)
        self.loaded: dict[int, np.ndarray] = {}

    def of(self, files: np.ndarray, load: Callable[[int], np.ndarray]) -> np.ndarray:
        """The address and length of the int64 array of each of these files, as `[files, 2]`."""

        def keep(file: int) -> None:
            if file not in self.loaded:
                self.loaded.setdefault(file, load(file))
            self._places[file] = address_of(self.loaded[file]), len(self.loaded[file])

        places = self._places.take(files, axis=0)
        if places.all():
            return places
        in_threads(keep, np.unique(files[~places.all(axis=1)]).tolist(), min(usable_cores(), _MOST_THREADS))
        return self._places.take(files, axis=0)
