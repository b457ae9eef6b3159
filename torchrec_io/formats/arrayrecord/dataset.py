"""The dataset over ArrayRecord files."""

from ...dataset.base import Dataset
from ...sources.base import Source
from ..options import options_of
from .source import ArrayRecordSource


class ArrayRecordDataset(Dataset):
    """Each Example or SequenceExample of ArrayRecord files as a flat dict, with its group's hash checked.

    It needs the extra `arrayrecord`. The length comes from the files' own indexes, without a scan.

    Args:
        files: a path, a glob, a directory, `name@N`, a URL, or a list of those.
        features: None to infer all features, a list of names to infer those, or a dict of `Feature`s, in which the
            entry `...: ...` infers the rest. Inferring reads all the data once.
        raw: give `{"record": bytes}` for each payload, whatever it holds.
        index: the path or URL that was given to `save_index`, if the index is not beside the data.
        storage_options: for fsspec, if `files` are URLs.

    >>> from array_record.python.array_record_module import ArrayRecordWriter
    >>> writer = ArrayRecordWriter("train.array_record", "group_size:1")
    >>> for example in rio.TFRecordDataset("train.tfrecord", raw=True):
    ...     writer.write(example["record"])
    >>> writer.close()
    >>> records = rio.ArrayRecordDataset("train.array_record", ["label"])
    >>> len(records), next(iter(records.batch(4)))
    (6, {'label': tensor([0, 1, 2, 3])})
    """

    @options_of(ArrayRecordSource.open)
    def __init__(self, source: Source) -> None:
        super().__init__(source)
