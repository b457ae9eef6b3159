"""TFRecord files as a source."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, Self

import numpy as np

from ...columns.blobs import Blobs
from ...columns.column import Columns
from ...errors import CorruptRecordError, Place, RowError
from ...features import Feature, FeatureSpec, Request
from ...sources.base import IndexPath, Source
from ...storage.growing import GrowingIndex, Walk
from ...storage.index import FileScan
from ...storage.paths import DataFile, Files
from . import framing
from .decode import Decoder
from .examples import ExampleSource, request_for
from .finding import find_tfrecords
from .given import GivenIndexes
from .infer import Summarizer
from .lengths import Measurer, has_values, is_measurable, lengths_in, numbers_in
from .locate import Keys, keys_in, locate

_INDEX_VERSION = 1


class TFRecordSource(ExampleSource):
    format = "TFRecord"
    has_checksums = True

    def __init__(
        self,
        files: Sequence[DataFile],
        request: Request | None,
        skip_damaged: int = 0,
        given: GivenIndexes | None = None,
    ) -> None:
        super().__init__(files, request)
        self.skip_damaged, self._given = skip_damaged, given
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
        source = cls(find_tfrecords(files, storage_options), request_for(features, raw)).skipping(skip_damaged)
        return source.indexed_at(None, storage_options) if index is None else source._with_index(index, storage_options)

    def _with_index(self, index: Files, storage_options: Mapping[str, object] | None) -> TFRecordSource:
        """One of ours, or else those of other tools. A folder that has both gives those."""
        self.indexed_at(None, storage_options)
        where = self._where(index) if isinstance(index, str | os.PathLike) else None
        self.index_at = where if where and where.find(self.saved_keys) else None
        if where and self.index_at and (self.skip_damaged or where.file()):
            return self
        if self.skip_damaged:
            raise ValueError("skip_damaged has to scan for damage, so it takes no index but one that it has saved")
        try:
            self._given, self.index_at = GivenIndexes(index, self.files, storage_options), None
        except (FileNotFoundError, ValueError) as error:
            if not self.index_at:
                error.args = (f"{error}. Nor is `index` what save_index(path) wrote for a dataset with these options",)
                raise
        return self

    @property
    def _to_measure(self) -> dict[str, Feature]:
        """The given features whose lengths the scan must keep, besides those that it infers."""
        given = self.request.named.items() if self.request else ()
        return {name: feature for name, feature in given if feature and is_measurable(name, feature)}

    @property
    def index_key(self) -> object:
        measured = sorted((name, feature.encoding or "") for name, feature in self._to_measure.items())
        return "tfrecord", _INDEX_VERSION, self._to_infer, self.skip_damaged, self._given and self._given.key, measured

    @property
    def saved_keys(self) -> Sequence[object]:
        """An index that has inferred every feature serves any request. One that lacks some lengths still serves."""
        wanted = [self._to_infer] + [None] * (self._to_infer is not None)
        return [] if self._given else [("tfrecord", _INDEX_VERSION, names, self.skip_damaged) for names in wanted]

    def save_index(self, path: IndexPath | None = None, storage_options: Mapping[str, Any] | None = None) -> list[str]:
        if self._given:
            return self.remade(_given=None).save_index(path, storage_options)
        return super().save_index(path, storage_options)

    def stored_lengths(self, name: str, ids: np.ndarray) -> np.ndarray | None:
        found, feature = super().stored_lengths(name, ids), self.features.get(name)
        if found is not None or not feature or self.request is None:
            return found
        return lengths_in(self.index, name, feature, bool(feature.encoding and self.step_size(name)), ids)

    def stored_numbers(self, name: str, ids: np.ndarray) -> np.ndarray | None:
        return None if self.sampled is not None else numbers_in(self.index, name, self.features[name], ids)

    def _is_known_to_exist(self, name: str) -> bool:
        return has_values(self.index, name)

    def known_scan(self, file: DataFile) -> FileScan | None:
        return self._given.in_place_of_scan(file) if self._given and self._to_infer == [] else None

    def compression(self, file: DataFile) -> str | None:
        return framing.detect_compression(file)

    def scan(self, file: DataFile, stream: BinaryIO, most: int | None) -> FileScan:
        wanted = self._to_infer
        measurer = Measurer(self._to_measure if most is None else {}, wanted)
        summarizer = None if wanted == [] else Summarizer(file.path, wanted, self._known_keys)
        if summarizer and most is None:
            summarizer.show = measurer.note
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
            measurer.end_chunk(found.payloads, is_checked=check_payloads)
            offsets.append(found.offsets)
            count, end, digest = count + len(found.offsets), found.end, found.digest
            if most is not None and count >= most:
                break
        # A stretch without framing counts as the fewest records that it can have held.
        damaged = [[message, max(size // max(largest, framing.HEADER), 1)] for message, size in damaged]
        summary = {"features": summarizer.summary() if summarizer else [], "damaged": damaged}
        if gaps:  # For each damage, the intact records before it, and whether its count is only an estimate.
            summary["gaps"] = gaps
        scanned = FileScan(
            np.concatenate([*offsets, [end]]), f"{digest:x}-{end}", summary, None, None if most else measurer
        )
        if self._given and most is None:
            self._given.check(file, scanned.offsets)
        return scanned

    @property
    def can_stream(self) -> bool:
        return True

    def reading_from(self, index: GrowingIndex, start: Self) -> Self:
        other = super().reading_from(index, start)
        vars(other).update(_decoders=dict(start._decoders), _given=None)
        return other

    def walker(self, start: Self) -> Walk:
        keys = Keys.for_names(list(start.features)) if self.request and self.request.rest else None

        def walk(file: DataFile, stream: BinaryIO, size: int) -> Iterator[np.ndarray]:
            damaged = 0
            for found in framing.scan(
                stream, file.path, bool(keys or self.skip_damaged), size, bool(self.skip_damaged)
            ):
                if isinstance(found, framing.Damage):
                    self.check_damage(damaged := damaged + 1 if found.size is not None else 1 << 62, found.error)
                    warnings.warn(f"left out damage: {found.error}", stacklevel=2)
                    continue
                with _placing(file, found):
                    if keys and (row := len(locate(found.payloads, keys, True).spans)) < len(found.payloads):
                        new = [key for key, _ in keys_in(found.payloads.view(row), row) if key not in start.features]
                        cause = (
                            "the first records of the stream lack this feature; give `features` to name those wanted"
                        )
                        raise RowError(row, cause, next(iter(new), None))
                yield np.append(found.offsets, found.end)

        return walk

    def undecoded(self) -> Source | None:
        return TFRecordSource(self.files, None, self.skip_damaged) if self.gives_examples else None

    def confirm(self) -> None:
        if "index" in vars(self):
            self.index.reader.confirm()

    def _decode_with(self, decoder: Decoder, ids: np.ndarray) -> Columns:
        return decoder.from_maps(self.index, ids) or decoder(self._payloads(ids))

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


@contextlib.contextmanager
def _placing(file: DataFile, chunk: framing.Chunk) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise error.at(Place(file.path, chunk.first + error.row, int(chunk.offsets[error.row]))) from None
