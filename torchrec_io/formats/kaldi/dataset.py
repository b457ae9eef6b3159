"""The dataset over OpenNMT-tf's sequence records."""

from __future__ import annotations

from ...dataset.base import Dataset
from ...sources.base import Source
from ..options import options_of
from .opennmt import SequenceRecordSource


class SequenceRecordDataset(Dataset):
    """`tensor`, float32 `[steps, depth]`, and `length` for each record of OpenNMT-tf 1 or 2. The depth is found.

    Args:
        files: a path, a glob, a directory, `name@N`, a URL, or a list of those.
        with_ids: also give `id`, the utterance id that `convert.ark_to_records` stores.
        skip_damaged: leave out up to this many damaged records, with a warning, instead of raising.
        storage_options: for fsspec, if `files` are URLs.

    Example:
        >>> path = rio.create_sequence_records([np.ones((3, 2)), np.ones((5, 2))], "speech.records")
        >>> [record["tensor"].shape for record in rio.SequenceRecordDataset(path)]
        [(3, 2), (5, 2)]
    """

    @options_of(SequenceRecordSource)
    def __init__(self, source: Source) -> None:
        super().__init__(source)
