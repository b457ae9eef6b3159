"""The dataset over OpenNMT-tf's sequence records."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...dataset.base import Dataset
from ...storage.paths import Files
from .opennmt import SequenceRecordSource


class SequenceRecordDataset(Dataset):
    """`tensor`, float32 `[steps, depth]`, and `length` for each record of OpenNMT-tf 1 or 2. The depth is found.

    Args:
        files: a path, a glob, a directory, `name@N`, a URL, or a list of those.
        with_ids: also give `id`, the utterance id that `convert.ark_to_records` stores.
        skip_damaged: leave out up to this many damaged records, with a warning, instead of raising.
        storage_options: for fsspec, if `files` are URLs.
    """

    def __init__(
        self,
        files: Files,
        *,
        with_ids: bool = False,
        skip_damaged: int = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(SequenceRecordSource.open(files, with_ids, storage_options).skipping(skip_damaged))
