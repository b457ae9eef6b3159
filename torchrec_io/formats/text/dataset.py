"""The datasets over text files."""

from __future__ import annotations

from ...dataset.base import Dataset
from ...sources.base import Source
from ..options import options_of
from .csv import CsvSource
from .libsvm import LibSVMSource
from .lines import TextLineSource


class TextLineDataset(Dataset):
    """`{"text": line}` for each line of text files, plain or compressed. Empty lines are kept.

    Args:
        files: a path, a glob, a directory, `name@N`, a URL, or a list of those.
        skip: leave out this many lines at the start of each file.
        comment: leave out the lines that start with this.
        encoding: the files' encoding, or None to get `bytes`.
        skip_damaged: leave out up to this many records that cannot be read, with a warning, instead of raising.
        index: the path or URL that was given to `save_index`, if the index is not beside the data.
        storage_options: for fsspec, if `files` are URLs.

    Example:
        >>> np.savetxt("lines.txt", ["# greetings", "hello", "good day"], "%s")
        >>> list(rio.TextLineDataset("lines.txt", comment="#"))
        [{'text': 'hello'}, {'text': 'good day'}]
    """

    @options_of(TextLineSource)
    def __init__(self, source: Source) -> None:
        super().__init__(source)


class CsvDataset(Dataset):
    """The rows of CSV files, plain or compressed, as dicts. Columns are matched by name, in any order.

    Args:
        files: a path, a glob, a directory, `name@N`, a URL, or a list of those.
        features: None to infer all columns from all rows, a list of names to infer those, or a dict of `Feature`s, in
            which the entry `...: ...` infers the rest.
        header: by default the first row names the columns, and is refused if it may be data; True accepts it
            anyway. For files with no header, a list of names, or False for those of `features` or else `column_0`...
        delimiter: by default a comma, semicolon, tab or bar, as found in each file. `" "` reads aligned columns.
        na_value: one or more values that mean "missing", as an empty field does.
        float_dtype: the dtype of inferred columns that hold fractions.
        decimal: `"."` or `","`. By default a point, except in files with semicolons that plainly use commas.
        quote: the character that quotes fields, or None if there is none. `"auto"` is `'"'`, except that it refuses
            lone quotes that would join the rows of a tab-separated file.
        trim: whether spaces in front of text are dropped. By default, if the whole file is written as `1, 2, a`.
        skip: leave out this many lines above each file's header.
        empty_rows: `"skip"` or `"keep"` rows such as `,,`. By default they are kept if every feature has a default.
            If not, those below the last record are skipped, and others raise.
        encoding: the files' encoding.
        skip_damaged: leave out up to this many records that cannot be read, with a warning, instead of raising.
        index: the path or URL that was given to `save_index`, if the index is not beside the data.
        storage_options: for fsspec, if `files` are URLs.

    Example:
        >>> np.savetxt("table.csv", [[1, 0.5], [2, 1.5]], "%g", ",", header="id,x", comments="")
        >>> next(iter(rio.CsvDataset("table.csv").batch(2)))
        {'id': tensor([1, 2]), 'x': tensor([0.5000, 1.5000], dtype=torch.float64)}
    """

    @options_of(CsvSource)
    def __init__(self, source: Source) -> None:
        super().__init__(source)


class LibSVMDataset(Dataset):
    """`label`, `indices` and `values` for each line of LibSVM files, and `qid` if they have it.

    Indices come sorted, and the values of a repeated index are added up.

    Args:
        files: a path, a glob, a directory, `name@N`, a URL, or a list of those.
        num_features: an index that would be this or more raises.
        dtype: of the values.
        label_dtype: by default int64 if every label is written as an integer, and else a float.
        dense: give `values` as `num_features` numbers, and no `indices`.
        zero_based: indices are used as written. If False they count from 1, and 1 is subtracted.
        multilabel: `label` is a list, written with commas.
        skip_damaged: leave out up to this many records that cannot be read, with a warning, instead of raising.
        index: the path or URL that was given to `save_index`, if the index is not beside the data.
        storage_options: for fsspec, if `files` are URLs.

    Example:
        >>> np.savetxt("train.svm", ["1 0:0.5 2:2", "0 1:3"], "%s")
        >>> [row["values"].tolist() for row in rio.LibSVMDataset("train.svm", 3, dense=True)]
        [[0.5, 0.0, 2.0], [0.0, 3.0, 0.0]]
    """

    @options_of(LibSVMSource)
    def __init__(self, source: Source) -> None:
        super().__init__(source)
