"""The dataset over MindRecord sets."""

from ...dataset.base import Dataset
from ...sources.base import Source
from ..options import options_of
from .source import MindRecordSource


class MindRecordDataset(Dataset):
    """Each row of MindSpore's sharded record files as a dict, in the order stored. The `.db` files are not needed.

    Args:
        files: one shard's path or URL, which opens its whole set; a glob or a directory, which opens each set in it
            once; or a list, in which a path stands for that shard alone, as in MindSpore.
        features: None for all fields, a list of names, or a dict of `Feature`s, in which the entry `...: ...` adds
            the rest.
        skip_damaged: leave out up to this many rows that do not decode, with a warning, instead of raising. A damaged
            length costs all the rows of its page.
        index: the path or URL that was given to `save_index`, if the index is not beside the data.
        storage_options: for fsspec, if `files` are URLs.

    >>> _ = rio.convert.to_mindrecord(ds, "train.mindrecord")
    >>> rows = rio.MindRecordDataset("train.mindrecord", ["label"])
    >>> len(rows), next(iter(rows.batch(4)))
    (6, {'label': tensor([0, 1, 2, 3])})
    """

    @options_of(MindRecordSource.open)
    def __init__(self, source: Source) -> None:
        super().__init__(source)
