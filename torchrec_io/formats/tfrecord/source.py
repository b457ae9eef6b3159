"""TFRecord files as a source."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from ..._support.lazy import lazy
from ...columns.blobs import Blobs
from ...columns.column import Column, Columns
from ...columns.conform import shape_is_open
from ...errors import CorruptRecordError, NotExampleError, Place, RowError, SchemaError, unknown_feature
from ...features import Feature, FeatureSpec, Request
from ...sources.base import Source
from ...sources.reading import Ask
from ...storage.index import FileScan
from ...storage.paths import DataFile, Files
from ..files import FileSource
from . import framing
from .decode import Decoder
from .episodes import Episodes
from .finding import find_tfrecords
from .given import GivenIndexes
from .infer import Seen, Summarizer, infer, merge
from .locate import FLAGS, IN_LISTS, MAX_COUNT, PRESENT, Keys, Located, keys_in, locate

_INDEX_VERSION = 1
_SAMPLED_FOR_NAMES = 64


class TFRecordSource(FileSource):
    """`request` is None for payloads as bytes."""

    format = "TFRecord"
    has_checksums = True

    gives_examples = True
    """False for a format that is stored as Examples but gives other records, so that it has no use for payloads."""

    def __init__(
        self,
        files: Sequence[DataFile],
        request: Request | None,
        skip_damaged: int = 0,
        given: GivenIndexes | None = None,
    ) -> None:
        super().__init__(files)
        self.request, self.skip_damaged, self._given = request, skip_damaged, given
        self._known_keys: Keys | None = None  # Lets each file start from the keys that the last one found.

    @classmethod
    def open(
        cls,
        files: Files,
        features: FeatureSpec = None,
        *,
        raw: bool = False,
        skip_damaged: int = 0,
        index: Files | None = None,
        storage_options: Mapping[str, object] | None = None,
    ) -> TFRecordSource:
        if raw and features is not None:
            raise ValueError("raw=True gives each payload undecoded, so it takes no features")
        if index is not None and skip_damaged:
            raise ValueError("skip_damaged has to scan the data for damage, so it takes no index")
        request = None if raw else Request.parse(features)
        found = find_tfrecords(files, storage_options)
        given = None if index is None else GivenIndexes(index, found, storage_options)
        return cls(found, request, given=given).skipping(skip_damaged)

    @property
    def _to_infer(self) -> list[str] | None:
        """The names whose features the scan must infer, or None for all."""
        if self.request is None:
            return []
        return None if self.request.rest else sorted(name for name, given in self.request.named.items() if not given)

    @property
    def index_key(self) -> object:
        return "tfrecord", _INDEX_VERSION, self._to_infer, self.skip_damaged, self._given and self._given.key

    @property
    def saved_keys(self) -> Sequence[object]:
        """An index that has inferred every feature serves any request."""
        every = ("tfrecord", _INDEX_VERSION, None, self.skip_damaged, None)
        return [] if self._given else [self.index_key] + [every] * (self._to_infer is not None)

    def save_index(self) -> list[str]:
        return TFRecordSource(self.files, self.request).save_index() if self._given else super().save_index()

    def known_scan(self, file: DataFile) -> FileScan | None:
        return self._given.in_place_of_scan(file) if self._given and self._to_infer == [] else None

    def compression(self, file: DataFile) -> str | None:
        return framing.detect_compression(file)

    def scan(self, file: DataFile, stream: BinaryIO, most: int | None) -> FileScan:
        wanted = self._to_infer
        summarizer = None if wanted == [] else Summarizer(file.path, wanted, self._known_keys)
        offsets, damaged, gaps, end, digest = [], list[Any](), [], 0, 0
        count, largest, check_payloads = 0, 0, bool(summarizer or self.skip_damaged)
        for found in framing.scan(stream, file.path, check_payloads, resume=bool(self.skip_damaged)):
            if isinstance(found, framing.Damage):
                if found.size is None:
                    raise found.error
                self.check_damage(len(damaged) + 1, found.error)
                damaged.append([f"{found.error} ({found.size} bytes left out)", found.size if found.is_stretch else 0])
                gaps.append([count, found.is_stretch])
                continue
            if self.skip_damaged:
                largest = max(largest, int(np.diff(found.offsets, append=found.end).max()))
            if summarizer:
                with _placing(file, found):
                    summarizer.add(found.payloads, found.first, found.offsets)
                self._known_keys = summarizer.keys
            offsets.append(found.offsets)
            count, end, digest = count + len(found.offsets), found.end, found.digest
            if most is not None and count >= most:
                break
        # A stretch without framing counts as the fewest records that it can have held.
        damaged = [[message, max(size // max(largest, framing.HEADER), 1)] for message, size in damaged]
        summary = {"features": summarizer.summary() if summarizer else [], "damaged": damaged}
        if gaps:  # For each damage, the intact records before it, and whether its count is only an estimate.
            summary["gaps"] = gaps
        scanned = FileScan(np.concatenate([*offsets, [end]]), f"{digest:x}-{end}", summary)
        if self._given and most is None:
            self._given.check(file, scanned.offsets)
        return scanned

    @lazy
    def seen(self) -> dict[str, Seen]:
        """What the scan saw of the features that it inferred."""
        return merge(summary["features"] for summary in self.index.each_summary())

    @lazy
    def features(self) -> dict[str, Feature]:
        if self.request is None:
            return {"record": Feature("bytes")}
        features = {}
        for name in self.request.names(self.seen if self.request.rest else ()):
            if given := self.request.named.get(name):
                features[name] = given
            elif found := self.seen.get(name):
                features[name] = infer(name, found, len(self))
            elif len(self):
                raise unknown_feature(name, [*self.seen, *self._sampled_names()], Place(self.files[0].path))
        return features

    @lazy
    def _decoders(self) -> dict[tuple[str, ...], Decoder]:
        self._check_lists_exist()
        self._check_steps_exist()
        return {}

    def decode(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        decoders, key = self._decoders, tuple(names)
        if self.request is None:
            return {"record": Column(self._payloads(ids).objects())}
        if not self.features:
            self._payloads(ids)
            raise RowError(0, "the records have no features; pass raw=True to read them as bytes", kind=NotExampleError)
        decoder = decoders.get(key) or decoders.setdefault(key, Decoder(self.features, names))
        return decoder.from_maps(self.index, ids) or decoder(self._payloads(ids))

    def step_size(self, name: str) -> int:
        """How many stored values make one step of a feature's first axis, or 0 if only decoding can tell."""
        feature = self.features[name]
        if isinstance(feature.shape, str) or feature.optional or feature.default is not None:
            return 0
        if feature.encoding:
            return int(feature.encoding == "image" and len(feature.shape) == 4)
        return 0 if None in feature.shape[1:] else math.prod(feature.shape[1:])

    @lazy
    def _episodes(self) -> dict[tuple[str, ...], Episodes]:
        _ = self._decoders
        return {}

    def undecoded(self) -> Source | None:
        return TFRecordSource(self.files, None, self.skip_damaged) if self.gives_examples else None

    def load_cut(self, ask: Ask) -> Columns:
        ids, names, cut = ask.ids, ask.names, ask.cut
        assert cut and names is not None
        if cut.names not in self._episodes:
            sizes = {name: self.step_size(name) for name in cut.names}
            self._episodes.setdefault(cut.names, Episodes(self.features, sizes, len(self.files)))
        return self._episodes[cut.names].read(self, ids, names, cut)

    def scan_lengths(self, name: str) -> Iterator[np.ndarray]:
        """Steps that are encoded one by one are counted without being decoded."""
        feature = self.features.get(name)
        if not (feature and feature.encoding and feature.shape[:1] == (None,) and self.step_size(name)):
            return super().scan_lengths(name)
        return (self._located(ids, [name]).spans[:, 0, 1] & 0xFFFFFFFF for ids in self.blocks(f"Measuring {name!r}"))

    def _located(self, ids: np.ndarray, names: list[str]) -> Located:
        return self.placing(ids, lambda: locate(self._payloads(ids), Keys.for_names(names)))

    def _payloads(self, ids: np.ndarray) -> Blobs:
        if not self._given:
            return framing.gather_payloads(self.index, ids)[1]
        doubt = "the file is damaged, or the index given for it does not fit it"
        try:
            records, payloads = framing.gather_payloads(self.index, ids)
        except RowError as error:
            raise RowError(error.row, f"{error.cause}; {doubt}", kind=CorruptRecordError) from None
        if (short := payloads.stops + framing.FOOTER != records.stops).any():
            raise RowError(short.argmax(), f"the record has another size; {doubt}", kind=CorruptRecordError)
        return payloads

    def _sampled_names(self) -> list[str]:
        ids = np.unique(np.linspace(0, len(self) - 1, _SAMPLED_FOR_NAMES).astype(np.int64))
        names: dict[str, None] = {}
        for record in ids.tolist():
            with contextlib.suppress(RowError):
                names.update((key, None) for key, _ in keys_in(self._payloads(np.array([record])).view(0), 0))
        return list(names)

    def _check_lists_exist(self) -> None:
        """A variable-length feature is empty where it is missing, so a mistyped name would be empty everywhere."""
        given = self.request.named.items() if self.request else ()
        unseen = [name for name, f in given if f and not f.is_fixed and f.default is None and not f.optional]
        if name := self._first_without(unseen, lambda totals: totals[:, PRESENT]):
            raise unknown_feature(name, self._sampled_names(), Place(self.files[0].path))

    def _check_steps_exist(self) -> None:
        """If every record has one bytes value, that is a whole array of unknown shape rather than a single step."""
        given = self.request.named.items() if self.request and self.sampled is None else ()
        doubtful = [name for name, f in given if f and f.is_shaped_by_steps]
        stepless = self._first_without(doubtful, lambda sums: (sums[:, FLAGS] & IN_LISTS) | (sums[:, MAX_COUNT] > 1))
        if stepless and not self._first_without([stepless], lambda totals: totals[:, MAX_COUNT]):
            raise SchemaError(shape_is_open(self.features[stepless]), Place(self.files[0].path), stepless)

    def _first_without(self, names: list[str], shows: Callable[[np.ndarray], np.ndarray]) -> str | None:
        """The first of the features for which no block of records `shows` anything in the totals of `locate`."""
        for ids in self.blocks("Looking for features") if names else ():
            shown = shows(self._located(ids, names).totals)
            if not (names := [name for name, found in zip(names, shown) if not found]):
                break
        return names[0] if names and len(self) else None


@contextlib.contextmanager
def _placing(file: DataFile, chunk: framing.Chunk) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise error.at(Place(file.path, chunk.first + error.row, int(chunk.offsets[error.row]))) from None
