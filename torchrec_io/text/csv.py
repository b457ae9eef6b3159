"""CSV files as a source. Rows are found once, by the scan, and split and parsed each time they are read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..arguments import whole_number
from ..columns import Columns
from ..errors import Place, RowError, SchemaError, nearest
from ..features import Feature, FeatureSpec, Request, as_names
from ..lazy import lazy
from ..storage.paths import DataFile, Files, find_files
from .csv_decode import Decoder, may_be_missing
from .csv_header import Options
from .csv_infer import Seen
from .csv_scan import TOTALS, Choice, CsvScanner
from .decoding import codec_name
from .scanning import Scanner, TextSource

_INDEX_VERSION = 2


class CsvSource(TextSource):
    def __init__(self, files: Sequence[DataFile], request: Request, options: Options, float_dtype: str) -> None:
        super().__init__(files)
        self._request, self._options, self._float_dtype, self.encoding = request, options, float_dtype, options.encoding

    @classmethod
    def open(
        cls,
        files: Files,
        features: FeatureSpec = None,
        *,
        header: bool | Iterable[str] | None = None,
        delimiter: str | None = None,
        na_value: str | Iterable[str] = (),
        float_dtype: Any = "float64",
        decimal: str | None = None,
        quote: str | None = '"',
        skip: int = 0,
        empty_rows: str | None = None,
        encoding: str = "utf-8",
        skip_damaged: int = 0,
        storage_options: Any = None,
    ) -> CsvSource:
        request = Request.parse(features)
        for name, given in request.named.items():
            if given and (given.shape != () or given.encoding):
                raise ValueError(f"a column holds one value a row, but {name!r} is {given}")
        names = _checked_header(header, request)
        if empty_rows is None and not request.rest and all(map(may_be_missing, request.named.values())):
            empty_rows = "keep"
        na_values = as_names(() if na_value is None else na_value if isinstance(na_value, Iterable) else [na_value])
        options = Options(
            header=names,
            delimiter=delimiter,
            quote=quote,
            decimal=decimal,
            skip=whole_number(skip, "skip"),
            encoding=codec_name(encoding),
            na_values=tuple(map(str, na_values)),
            empty_rows=empty_rows,
        )
        _check(options)
        if Feature(float_dtype).numpy_dtype.kind != "f":
            raise TypeError(f"float_dtype must be a floating-point dtype, not {float_dtype!r}")
        found = find_files(files, storage_options=storage_options)
        return cls(found, request, options, Feature(float_dtype).dtype).skipping(skip_damaged)

    @property
    def _choice(self) -> Choice:
        named = sorted(self._request.named.items())
        inferred, texts = [name for name, f in named if not f], [name for name, f in named if f and f.dtype == "str"]
        given = {name: f for name, f in named if f}
        if self._request.rest:
            return Choice(None, list(given), texts, given if self.skip_damaged else None)
        return Choice(inferred, [], texts, given if self.skip_damaged else None)

    @property
    def scanner_key(self) -> Any:
        return "csv", _INDEX_VERSION, self._options, self._choice

    def scanner(self) -> Scanner:
        return CsvScanner(self._options, self._choice)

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
        each = [(file, Seen(*summary["seen"][name])) for file, summary in headed]
        total = sum((seen for _, seen in each), Seen())
        # A preview cannot tell that a word is rare.
        if not (total.word and self.sampled is not None) and (cause := total.doubt(name)):
            file, (offset, _) = next((f, at) for f, seen in each if (at := seen.word if total.word else seen.odd))
            raise SchemaError(cause, self.place_at(file, offset), name)
        return total.feature(self._float_dtype)

    @lazy
    def _decoders(self) -> dict[tuple[str, ...], Decoder]:
        return {}

    @lazy
    def _totals(self) -> np.ndarray:
        """The rows of totals. They raise only when they are read, so that a slice can leave them out."""
        return self.index.firsts[1:][[bool(summary and summary["totals"]) for summary in self.summaries]] - 1

    def decode(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        if len(self._totals) and (is_total := np.isin(ids, self._totals)).any():
            advice = "leave it out with slice(0, -1), or pass skip_damaged= with the count of such files"
            raise RowError(is_total.argmax(), f"{TOTALS}; {advice}; if it is a record, give each column a Feature")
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
    for name, mark in (("delimiter", options.delimiter), ("quote", options.quote)):
        if mark is not None and not (
            isinstance(mark, str) and len(mark) == 1 and mark.isascii() and mark not in "\r\n"
        ):
            raise ValueError(f"{name} must be one ASCII character, not {mark!r}")
    if options.quote and options.quote == options.delimiter:
        raise ValueError(f"delimiter and quote must differ, but both are {options.quote!r}")
    if options.decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {options.decimal!r}")
    if options.empty_rows not in (None, "skip", "keep"):
        raise ValueError(f"empty_rows must be 'skip' or 'keep', not {options.empty_rows!r}")
    if ",\n".encode(options.encoding) != b",\n" or options.encoding.startswith(("iso2022", "hz", "utf-7", "johab")):
        raise ValueError(f"CSV files in {options.encoding} cannot be split in place; save them as UTF-8")
