"""The dataset over TFRecord files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...dataset.base import Dataset
from ...features import FeatureSpec
from ...storage.paths import Files
from .source import TFRecordSource


class TFRecordDataset(Dataset):
    """Examples or SequenceExamples from TFRecord files, plain or compressed, as flat dicts. CRCs are checked.

    Args:
        files: a path, a glob, a directory, `name@N`, a URL, or a list of those.
        features: None to infer all features, a list of names to infer those, or a dict of `Feature`s, in which the
            entry `...: ...` infers the rest.
        raw: give `{"record": bytes}` for each payload, whatever it holds.
        skip_damaged: leave out up to this many damaged records, with a warning, instead of raising.
        index: the index files of DALI or of the `tfrecord` package, one for each data file and spelled as `files` is.
            With `raw` or a `Feature` for every name they save the scan. They are checked against the data.
        storage_options: for fsspec, if `files` are URLs.
    """

    def __init__(
        self,
        files: Files,
        features: FeatureSpec = None,
        *,
        raw: bool = False,
        skip_damaged: int = 0,
        index: Files | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(TFRecordSource.open(files, features, raw, skip_damaged, storage_options, index))
