"""The dataset over MindRecord sets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...dataset.base import Dataset
from ...features import FeatureSpec
from ...storage.paths import Files
from .source import MindRecordSource


class MindRecordDataset(Dataset):
    """The rows of MindSpore's sharded record files, as dicts. The `.db` files are not needed.

    Args:
        files: one shard's path or URL, which opens its whole set; a glob or a directory, which opens each set in it
            once; or a list, in which a path stands for that shard alone, as in MindSpore.
        features: None for all fields, a list of names, or a dict of `Feature`s, in which the entry `...: ...` adds
            the rest.
        storage_options: for fsspec, if `files` are URLs.
    """

    def __init__(
        self, files: Files, features: FeatureSpec = None, *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(MindRecordSource.open(files, features, storage_options))
