"""DALI on the CPU, unshuffled. It checks no CRC, and reads neither feature lists nor compressed files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from nvidia.dali import fn, pipeline_def, tfrecord, types

from ..job import Job
from .workloads import WORKLOADS, files_in, tally


def read(name: str, folder: str, indexes: str, threads: int) -> Job:
    workload = WORKLOADS[name]
    features = {}
    for key, (kind, shape) in workload.spec.items():
        dtype, default = {"int64": (tfrecord.int64, 0), "float32": (tfrecord.float32, 0.0)}.get(
            kind, (tfrecord.string, "")
        )
        is_list = None in shape
        features[key] = (
            tfrecord.VarLenFeature(dtype, default) if is_list else tfrecord.FixedLenFeature((), dtype, default)
        )

    @pipeline_def(batch_size=workload.batch, num_threads=threads, device_id=None)
    def graph() -> Any:
        parsed = fn.readers.tfrecord(path=files_in(folder), index_path=files_in(indexes), features=features)
        return tuple(
            fn.reinterpret(parsed[key], dtype=types.FLOAT)
            if kind == "raw"
            else fn.pad(parsed[key])
            if None in shape
            else parsed[key]
            for key, (kind, shape) in workload.spec.items()
        )

    pipeline = graph()
    pipeline.build()

    def run() -> Iterator[dict[str, Any]]:
        """DALI wraps around at the end. Each workload is a whole number of batches, so a pass has each record once."""
        for _ in range(workload.records // workload.batch):
            yield {
                key: [np.asarray(row) for row in out] if kind == "bytes" else out.as_array()
                for (key, (kind, _)), out in zip(workload.spec.items(), pipeline.run())
            }

    return Job(run, tally(name))
