"""The dataset over TFRecord files."""

from ...dataset.base import Dataset
from ...sources.base import Source
from ..options import options_of
from .source import TFRecordSource


class TFRecordDataset(Dataset):
    """Each Example or SequenceExample of TFRecord files, plain or compressed, as a flat dict, with its CRCs checked.

    Args:
        files: a path, a glob, a directory, `name@N`, a URL, or a list of those.
        features: None to infer all features, a list of names to infer those, or a dict of `Feature`s, in which the
            entry `...: ...` infers the rest.
        raw: give `{"record": bytes}` for each payload, whatever it holds.
        skip_damaged: leave out up to this many damaged records, with a warning, instead of raising.
        index: the path or URL that was given to `save_index`, if the index is not beside the data. Or the index files
            of DALI or of the `tfrecord` package, one for each data file and spelled as `files` is. With `raw` or a
            `Feature` for every name those save the scan. They are checked against the data.
        storage_options: for fsspec, if `files` are URLs.

    >>> records = rio.TFRecordDataset("train.tfrecord", ["label"])
    >>> len(records), next(iter(records.batch(4)))
    (6, {'label': tensor([0, 1, 2, 3])})
    """

    @options_of(TFRecordSource.open)
    def __init__(self, source: Source) -> None:
        super().__init__(source)
