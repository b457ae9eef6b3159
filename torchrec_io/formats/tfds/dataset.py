"""The dataset over a TensorFlow Datasets directory."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ...dataset.base import Dataset
from ...features import FeatureSpec
from .source import TFDSSource


class TFDSDataset(Dataset):
    """A split of a directory that TFDS has built, RLDS included, typed by its `features.json`.

    Records are flat dicts, with nested names joined by `/`. A shard is not opened until it is reached.

    Args:
        directory: the path or URL of one version, which holds `dataset_info.json`.
        split: a name, a slice such as `"train[:10%]"`, `"train[100:]"` or `"train[:2shard]"`, several joined by `+`,
            or `"all"`.
        features: None for all, a list of names, or a dict of `Feature`s to read some in another way (to resize an
            image, for example), in which the entry `...: ...` keeps the rest.
        decode_images: give images and video frames as arrays, `[height, width, channels]`, instead of bytes.
        storage_options: for fsspec, if `directory` is a URL.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        split: str = "train",
        features: FeatureSpec = None,
        decode_images: bool = False,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(TFDSSource.open(directory, split, features, decode_images, storage_options))
