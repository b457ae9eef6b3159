"""CSV files as a source. Rows are found once, by the scan, and split and parsed each time they are read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arguments import whole_number
from ..blobs import Blobs
from ..columns import Column, Columns, offsets_of
from ..conform import conform
from ..errors import Place, RowError, SchemaError, nearest
from ..features import Feature, FeatureSpec, Request, as_names
from ..lazy import lazy
from ..storage.paths import DataFile, Files, find_files
from .csv_header import Header, Options, read_header
from .csv_infer import Seen
from .csv_rows import Cells, Dialect, find_rows, split
from .decoding import codec_name, decoded, is_decodable
from .numbers import MISSING, TEXT, Numbers, parse_numbers
from .scanning import Chunk, Scanner, TextFault, TextSource

_INDEX_VERSION = 1


class CsvSource(TextSource):
    def __init__(self, files: Sequence[DataFile], request: Request, options: Options, float_dtype: str) -> None:
        super().__init__(files)
        self._request, self._options, self._float_dtype, self.encoding = request, options, float_dtype, options.encoding

    @classmethod
    def open(
        cls,
        files: Files,
        features: FeatureSpec = None,
        header: bool | Iterable[str] | None = None,
        delimiter: str | None = None,
        na_value: str | Iterable[str] = (),
        float_dtype: Any = "float64",
        decimal: str | None = None,
        quote: str | None = '"',
        skip: int = 0,
        empty_rows: str | None = None,
        encoding: str = "utf-8",
        storage_options: Any = None,
    ) -> CsvSource:
        request = Request.parse(features)
        for name, given in request.named.items():
            if given and (given.shape != () or given.encoding):
                raise ValueError(f"a column holds one value a row, but {name!r} is {given}")
        names = _checked_header(header, request)
        if empty_rows is None and not request.rest and all(map(_may_be_missing, request.named.values())):
            empty_rows = "keep"
        na_values = as_names(() if na_value is None else na_value if isinstance(na_value, Iterable) else [na_value])
        options = Options(
            names,
            delimiter,
            quote,
            decimal,
            whole_number(skip, "skip"),
            codec_name(encoding),
            tuple(map(str, na_values)),
            empty_rows,
        )
        _check(options)
        if Feature(float_dtype).numpy_dtype.kind != "f":
            raise TypeError(f"float_dtype must be a floating-point dtype, not {float_dtype!r}")
        return cls(find_files(files, storage_options=storage_options), request, options, Feature(float_dtype).dtype)

    @property
    def _choice(self) -> _Choice:
        named = sorted(self._request.named.items())
        inferred, texts = [name for name, f in named if not f], [name for name, f in named if f and f.dtype == "str"]
        given = [name for name, f in named if f] if self._request.rest else []
        return _Choice(None if self._request.rest else inferred, given, texts)

    @property
    def index_key(self) -> Any:
        return "csv", _INDEX_VERSION, self._options, self._choice

    def scanner(self) -> Scanner:
        return _CsvScanner(self._options, self._choice)

    @lazy
    def features(self) -> dict[str, Feature]:
        headed = [(file, summary) for file, summary in zip(self.files, self.index.summaries) if summary]
        found = dict.fromkeys(name for _, summary in headed for name in summary["names"] if name)
        features = {}
        for name in self._request.names(found):
            given = self._request.named.get(name)
            for file, summary in headed:
                if name not in summary["seen"] and name not in summary["names"]:
                    if name not in found or not _may_be_missing(given):
                        cause = f"the file has no such column; {nearest(name, filter(None, summary['names']))}"
                        hint = "; to read it where it is, give it a Feature with optional=True" * (name in found)
                        raise SchemaError(cause + hint, Place(file.path), name)
            features[name] = given or self._inferred(name, headed)
        return features

    def _inferred(self, name: str, headed: list[tuple[DataFile, Any]]) -> Feature:
        total, where = Seen(), self.files[0]
        for file, summary in headed:
            kinds, has_words, odd = summary["seen"][name]
            where = where if total.odd else file
            total = Seen(total.kinds | kinds, total.has_words or has_words, total.odd or odd)
        if total.odd and (cause := total.doubt(name)):
            raise SchemaError(cause, self.place_at(where, total.odd[0]), name)
        return total.feature(self._float_dtype)

    @lazy
    def _decoders(self) -> dict[tuple[str, ...], _Decoder]:
        return {}

    def decode(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        key = tuple(names)
        if key not in self._decoders:
            features = {name: self.features[name] for name in names}
            self._decoders[key] = _Decoder(features, self.index.summaries, self._options)
        files, starts, sizes = self.index.ranges(ids)
        return self._decoders[key](self.index.reader.gather(files, starts, sizes), files)


class _Choice(NamedTuple):
    """What the scan looks at: the columns to infer (None for all but `given`), and those that were given as str."""

    inferred: list[str] | None
    given: list[str]
    texts: list[str]


class _CsvScanner(Scanner):
    def __init__(self, options: Options, choice: _Choice) -> None:
        self._options, self._choice = options, choice
        self._header: Header | None = None
        self._seen: dict[str, Seen] = {}

    def find(self, chunk: Chunk) -> tuple[np.ndarray, int]:
        is_first = self._header is None
        header = self._header = self._header or read_header(chunk, self._options)
        if header is None:
            return np.empty(0, np.int64), 0
        if is_first:
            self._choose(header)
        rows, policy = find_rows(chunk, header.end if is_first else 0, header.dialect), self._options.empty_rows
        fits = rows.widths == len(header.names)
        kept = ~rows.empty | (fits & (policy != "skip"))
        if (kept & ~fits).any():
            row = (kept & ~fits).argmax()
            raise TextFault(rows.starts[row], header.misfit(int(rows.widths[row]), is_first and row < 10))
        if policy is None and (kept & rows.empty).any():
            cause = "the row is empty; pass empty_rows='skip', or 'keep' if it is a record with every value missing"
            raise TextFault(rows.starts[(kept & rows.empty).argmax()], cause)
        return rows.starts[kept], rows.end

    def _choose(self, header: Header) -> None:
        """Slots go to the columns to infer, then to those given as str, then to those without a name."""
        inferred, given = self._choice.inferred, {"", *self._choice.given}
        wanted = set(header.names) - given if inferred is None else set(inferred)
        self._seen = {name: Seen() for name in header.names if name in wanted}
        groups = wanted, set(self._choice.texts), {""}
        self._columns = [column for group in groups for column, name in enumerate(header.names) if name in group]
        slots = {column: slot for slot, column in enumerate(self._columns)}
        self._layout = header.dialect.layout([slots.get(column, -1) for column in range(len(header.names))])

    def inspect(self, records: Blobs, base: int) -> None:
        header, encoding = self._header, self._options.encoding
        if not (header and self._columns):
            return
        cells = _cells(records, self._layout, np.zeros(len(records), np.int64), len(self._columns), self._options)
        is_text = is_decodable(records.buffer[records.starts[0] : records.stops[-1]], encoding)
        for slot, column in enumerate(self._columns) if not is_text or "" in header.names else ():
            if header.names[column]:
                _texts(cells, slot, header.names[column], self._options, "str")
            elif (filled := cells.stops[:, slot] > cells.starts[:, slot]).any():
                raise RowError(filled.argmax(), header.unnamed(column))
        if not (count := len(self._seen)):
            return
        kinds = parse_numbers(cells.blobs(slice(count)), header.dialect.point).kinds.reshape(-1, count)
        for slot, ((name, seen), found) in enumerate(zip(self._seen.items(), np.bitwise_or.reduce(kinds).tolist())):
            seen.kinds |= found
            if found & TEXT and not seen.has_words:
                seen.look_at(cells.blobs(slot)[kinds[:, slot] == TEXT], name, base, encoding)

    def summary(self) -> Any:
        seen = {name: [found.kinds, found.has_words, found.odd] for name, found in self._seen.items()}
        return self._header and {"dialect": self._header.dialect, "names": self._header.names, "seen": seen}


class _Decoder:
    """Decodes some columns. Those of one numeric dtype get neighbouring slots, and are converted together."""

    def __init__(self, features: dict[str, Feature], summaries: list[Any], options: Options) -> None:
        self._features, self._options = features, options
        groups: dict[np.dtype, list[str]] = {}
        for name, feature in features.items():
            groups.setdefault(feature.numpy_dtype, []).append(name)
        self._texts = groups.pop(np.dtype(object), [])
        self._groups = groups
        order = [*(name for names in groups.values() for name in names), *self._texts]
        self._slots = {name: slot for slot, name in enumerate(order)}
        forms = [(Dialect(*s["dialect"]), tuple(s["names"])) if s else (Dialect(",", None), ()) for s in summaries]
        layouts = {f: f[0].layout([self._slots.get(name, -1) for name in f[1]]) for f in dict.fromkeys(forms)}
        firsts = dict(zip(layouts, offsets_of([len(layout) for layout in layouts.values()])))
        self._layouts, self._which = np.concatenate(list(layouts.values())), np.array([firsts[f] for f in forms])
        self._points = np.concatenate([dialect.point for dialect, _ in forms])

    def __call__(self, records: Blobs, files: np.ndarray) -> Columns:
        """Raises `RowError`."""
        cells = _cells(records, self._layouts, self._which[files], len(self._slots), self._options)
        columns, points = {}, self._points[files]
        for dtype, names in self._groups.items():
            first = self._slots[names[0]]
            numbers = parse_numbers(cells.blobs(slice(first, first + len(names))), points)
            columns.update(self._numbers(numbers, names, dtype))
        for name in self._texts:
            slot, feature = self._slots[name], self._features[name]
            texts = _texts(cells, slot, name, self._options, feature.dtype)
            columns[name] = _completed(texts, cells.stops[:, slot] == cells.starts[:, slot], feature, name)
        return {name: columns[name] for name in self._features}

    def _numbers(self, numbers: Numbers, names: list[str], dtype: np.dtype) -> Columns:
        missing = (numbers.kinds & MISSING).astype(bool)
        try:
            values = numbers._replace(kinds=numbers.kinds & (255 - MISSING)).values(dtype)
        except RowError as error:
            row, slot = divmod(error.row, len(names))
            has_comma = b"," in bytes(numbers.fields.view(error.row))
            hint = "; pass decimal=',' if that is a decimal comma" * has_comma
            raise RowError(row, error.cause + hint, names[slot]) from None
        by_column = np.ascontiguousarray(values.reshape(-1, len(names)).T)
        if not missing.any():
            return {name: _completed(row, None, self._features[name], name) for name, row in zip(names, by_column)}
        parts = zip(names, by_column, missing.reshape(-1, len(names)).T)
        return {name: _completed(row, absent, self._features[name], name) for name, row, absent in parts}


def _cells(records: Blobs, layouts: np.ndarray, which: np.ndarray, slots: int, options: Options) -> Cells:
    cells = split(records, layouts, which, slots)
    for word in options.na_values:
        cells.blank_out(word.encode(options.encoding))
    return cells


def _texts(cells: Cells, slot: int, name: str, options: Options, dtype: str) -> np.ndarray:
    try:
        texts = decoded(cells.blobs(slot), options.encoding if dtype == "str" else None)
    except RowError as error:
        raise RowError(error.row, error.cause, name, error.kind) from None
    for row in np.flatnonzero(cells.escaped[:, slot]).tolist():
        quote: Any = options.quote if dtype == "str" else str(options.quote).encode()
        texts[row] = texts[row].replace(2 * quote, quote)
    return texts


def _completed(values: np.ndarray, missing: np.ndarray | None, feature: Feature, name: str) -> Column:
    """The column, with the feature's default in the rows that are missing."""
    if missing is None or not missing.any():
        return Column(values, present=np.ones(len(values), bool) if feature.optional else None)
    if not _may_be_missing(feature):
        return conform(Column(values[~missing], (offsets_of(~missing),)), feature, name)
    values[missing] = feature.filler
    return Column(values, present=~missing if feature.optional else None)


def _may_be_missing(feature: Feature | None) -> bool:
    return bool(feature and (feature.optional or feature.default is not None))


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
