"""DALI on the CPU as its ResNet example reads ImageNet, with default options, unshuffled. It checks no CRC."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from nvidia.dali import fn, pipeline_def, tfrecord

from ..job import Job
from .workloads import BATCH, RATIO, RECORDS, SCALE, SIZE, files_in, tally


def read(folder: str, indexes: str) -> Job:
    features = {
        "image": tfrecord.FixedLenFeature((), tfrecord.string, ""),
        "label": tfrecord.FixedLenFeature((), tfrecord.int64, 0),
    }

    @pipeline_def(batch_size=BATCH, num_threads=len(os.sched_getaffinity(0)), device_id=None)
    def graph() -> Any:
        parsed = fn.readers.tfrecord(path=files_in(folder), index_path=files_in(indexes), features=features)
        image = fn.decoders.image_random_crop(parsed["image"], random_area=SCALE, random_aspect_ratio=RATIO)
        return fn.flip(fn.resize(image, size=(SIZE, SIZE)), horizontal=fn.random.coin_flip()), parsed["label"]

    pipeline = graph()
    pipeline.build()

    def run() -> Iterator[dict[str, Any]]:
        for _ in range(RECORDS // BATCH):
            yield {key: out.as_array() for key, out in zip(features, pipeline.run())}

    return Job(run, tally)
