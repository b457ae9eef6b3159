"""CSV files as a source. Rows are found once, by the scan, and split and parsed each time they are read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._support.arguments import whole_number
from ..._support.lazy import lazy
from ...columns.column import Columns
from ...columns.values import DType
from ...errors import Place, SchemaError, nearest
from ...features import Feature, FeatureSpec, Request, as_names
from ...plan.order import Layout
from ...sources.base import IndexPath
from ...storage.paths import DataFile, Files, find_files
from .csv_decode import Decoder, may_be_missing
from .csv_header import Options
from .csv_infer import WORD, Seen, doubt, feature_of
from .csv_scan import CsvScanner
from .decoding import codec_name
from .scanning import Scanner, TextSource

_INDEX_VERSION = 3


class CsvSource(TextSource):
    format = "CSV"

    def __init__(
        self,
        files: Files,
        features: FeatureSpec = None,
        *,
        header: bool | Iterable[str] | None = None,
        delimiter: str | None = None,
        na_value: str | Iterable[str] = (),
        float_dtype: DType = "float64",
        decimal: str | None = None,
        quote: str | None = "auto",
        trim: bool | None = None,
        skip: int = 0,
        empty_rows: str | None = None,
        encoding: str = "utf-8",
        skip_damaged: int = 0,
        index: IndexPath | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._request = request = Request.parse(features)
        for name, given in request.named.items():
            if given and (given.shape != () or given.encoding):
                raise ValueError(f"a column holds one value a row, but {name!r} is {given}")
        names = _checked_header(header, request)
        if empty_rows is None and not request.rest and all(map(may_be_missing, request.named.values())):
            empty_rows = "keep"
        na_values = as_names(() if na_value is None else na_value if isinstance(na_value, Iterable) else [na_value])
        self._options = Options(
            header=names,
            delimiter=delimiter,
            quote=quote,
            trim=trim,
            decimal=decimal,
            skip=whole_number(skip, "skip"),
            encoding=codec_name(encoding),
            na_values=tuple(map(str, na_values)),
            empty_rows=empty_rows,
        )
        _check(self._options)
        if Feature(float_dtype).numpy_dtype.kind != "f":
            raise TypeError(f"float_dtype must be a floating-point dtype, not {float_dtype!r}")
        self._float_dtype, self.encoding = Feature(float_dtype).dtype, self._options.encoding
        super().__init__(find_files(files, storage_options=storage_options))
        self.skipping(skip_damaged).indexed_at(index, storage_options)

    @property
    def scanner_key(self) -> Any:
        return "csv", _INDEX_VERSION, self._options, sorted(self._request.named.items()), self._request.rest

    def scanner(self) -> Scanner:
        return CsvScanner(self._options, self._request, bool(self.skip_damaged))

    @lazy
    def layout(self) -> Layout:
        _ = self.features  # So that a file that can be counted can be read.
        return super().layout

    @lazy
    def features(self) -> dict[str, Feature]:
        headed = [(file, summary) for file, summary in zip(self.files, self.summaries) if summary]
        found = dict.fromkeys(name for _, summary in headed for name in summary["names"] if name)
        features = {}
        for name in self._request.names(found):
            given = self._request.named.get(name)
            for file, summary in headed:
                if name not in summary["seen"] and name not in summary["names"]:
                    if name not in found or not may_be_missing(given):
                        cause = f"the file has no such column; {nearest(name, filter(None, summary['names']))}"
                        hint = "; to read it where it is, give it a Feature with optional=True" * (name in found)
                        raise SchemaError(cause + hint, Place(file.path), name)
            features[name] = given or self._inferred(name, headed)
        return features

    def _inferred(self, name: str, headed: list[tuple[DataFile, Any]]) -> Feature:
        kinds, numbers, texts, peaks = zip((0, 0, 0, 0.0), *(summary["seen"][name] for _, summary in headed))
        seen = Seen(int(np.bitwise_or.reduce(kinds)), sum(numbers), sum(texts), max(peaks))
        if seen.texts:
            file, summary = max(headed, key=lambda pair: pair[1]["examples"][name][0])
            rank, offset, text = summary["examples"][name]
            # A preview cannot tell that a word is rare.
            if not (rank == WORD and self.sampled is not None) and (cause := doubt(seen, name, rank, text)):
                raise SchemaError(cause, self.place_at(file, offset), name)
        return feature_of(seen, self._float_dtype)

    @lazy
    def _decoders(self) -> dict[tuple[str, ...], Decoder]:
        return {}

    def decode(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        key = tuple(names)
        if key not in self._decoders:
            features = {name: self.features[name] for name in names}
            self._decoders[key] = Decoder(features, self.summaries, self._options)
        files, starts, sizes = self.index.ranges(ids)
        return self._decoders[key](self.index.reader.gather(files, starts, sizes), files)


def _checked_header(header: Any, request: Request) -> bool | tuple[str, ...] | None:
    if header is False and not request.rest and not all(name.startswith("column_") for name in request.named):
        return tuple(request.named)
    if header is None or isinstance(header, bool):
        return header
    names = tuple(header) if isinstance(header, Iterable) and not isinstance(header, str) else ()
    if not names or not all(name and isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"header must be True, False, or a different name for each column, not {header!r}")
    return names


def _check(options: Options) -> None:
    quote = '"' if options.quote == "auto" else options.quote
    for name, mark in (("delimiter", options.delimiter), ("quote", quote)):
        if mark is not None and not (
            isinstance(mark, str) and len(mark) == 1 and mark.isascii() and mark not in "\r\n"
        ):
            raise ValueError(f"{name} must be one ASCII character, not {mark!r}")
    if quote and quote == options.delimiter:
        raise ValueError(f"delimiter and quote must differ, but both are {quote!r}")
    if options.decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {options.decimal!r}")
    if options.empty_rows not in (None, "skip", "keep"):
        raise ValueError(f"empty_rows must be 'skip' or 'keep', not {options.empty_rows!r}")
    if ",\n".encode(options.encoding) != b",\n" or options.encoding.startswith(("iso2022", "hz", "utf-7", "johab")):
        raise ValueError(f"CSV files in {options.encoding} cannot be split in place; save them as UTF-8")
