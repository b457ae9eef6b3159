"""scikit-learn's loader, which reads a whole file into one sparse matrix, with no shuffling or batches."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_svmlight_file

from ..job import Job
from .workloads import NUM_FEATURES


def read(folder: str) -> Job:
    def run() -> Any:
        for path in Path(folder).iterdir():
            yield load_svmlight_file(path, n_features=NUM_FEATURES, dtype=np.float32, zero_based=True)

    def tally(loaded: Any) -> tuple[int, float]:
        matrix, labels = loaded
        return len(labels), sum(part.sum(dtype=np.float64) for part in (labels, matrix.indices, matrix.data))

    return Job(run, tally)
