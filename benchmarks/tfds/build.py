"""Building a workload with the real TFDS: `python -m benchmarks.tfds.build NAME FOLDER`, beside TensorFlow."""

from __future__ import annotations

import io
import sys
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image
from tensorflow_datasets.core.utils import gcs_utils

from .workloads import ROBOTS, Robot

gcs_utils._is_gcs_disabled = True
F, rng = tfds.features, np.random.default_rng(0)


def jpeg(height: int, width: int) -> bytes:
    """Smooth shapes with grain, at about the two to three bits a pixel of a photograph."""
    coarse = Image.fromarray(rng.integers(0, 240, (height // 12, width // 12, 3), np.uint8))
    pixels = np.asarray(coarse.resize((width, height))).clip(0, 240) + rng.integers(0, 16, (height, width, 1), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def photos() -> tuple[Any, Any]:
    sizes = [(375, 500), (500, 375), (333, 500), (480, 640), (256, 341), (400, 400)]
    records = ({"image": jpeg(*sizes[i % len(sizes)]), "label": i % 1000} for i in range(1500))
    return {"image": F.Image(encoding_format="jpeg"), "label": F.ClassLabel(num_classes=1000)}, records


def episodes(robot: Robot) -> tuple[Any, Any]:
    def vector(size: int) -> Any:
        return F.Tensor(shape=(size,), dtype=np.float32)

    def step(t: int, count: int) -> dict[str, Any]:
        seen = {"state": rng.random(7, np.float32), **({"image": jpeg(robot.side, robot.side)} if robot.side else {})}
        language = {"language_instruction": "put the carrot on the plate"}
        language |= {"language_embedding": rng.random(512, np.float32)} if robot.side else {}
        flags = {"is_first": t == 0, "is_last": t == count - 1, "is_terminal": t == count - 1}
        return {"observation": seen, "action": rng.integers(0, 9, 7).astype("f"), "reward": 0, **language, **flags}

    camera = {"image": F.Image(shape=(robot.side, robot.side, 3), encoding_format="jpeg")} if robot.side else {}
    steps = {"observation": {"state": vector(7), **camera}, "action": vector(7), "reward": np.float32}
    steps |= {"language_instruction": F.Text(), **({"language_embedding": vector(512)} if robot.side else {})}
    steps |= dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_)
    counts = rng.integers(20, 61, robot.episodes).tolist()
    return {"steps": F.Dataset(steps)}, ({"steps": [step(t, count) for t in range(count)]} for count in counts)


def build(name: str, folder: str) -> None:
    prepare(folder, *(photos() if name == "jpeg" else episodes(ROBOTS[name])))


def prepare(folder: str, features: Any, records: Any, file_format: str = "tfrecord") -> None:
    class Workload(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> Any:
            return tfds.core.DatasetInfo(builder=self, features=F.FeaturesDict(features))

        def _split_generators(self, manager: Any) -> Any:
            return {"train": self._generate_examples()}

        def _generate_examples(self) -> Any:
            return enumerate(records)

    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=8)
    Workload(data_dir=folder, file_format=file_format).download_and_prepare(download_config=config)


if __name__ == "__main__":
    build(*sys.argv[1:])
