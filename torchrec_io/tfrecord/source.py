"""TFRecord files as a source."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from ..arguments import whole_number
from ..blobs import Blobs
from ..columns import Column, Columns
from ..errors import CorruptRecordError, Place, RowError, unknown_feature
from ..features import Feature, FeatureSpec, Request
from ..lazy import lazy
from ..sources.files import FileSource
from ..storage.index import FileScan
from ..storage.paths import NOT_DATA, DataFile, Files, find_files
from . import framing
from .decode import Decoder
from .infer import Seen, Summarizer, infer, merge
from .locate import PRESENT, Keys, keys_in, locate

NOT_TFRECORD = (*NOT_DATA, "*.pb", "*.pbtxt", "*.txt", "*.csv", "*.tsv", "*.db", "*.py", "*.log", "*.array_record*")

_INDEX_VERSION = 1
_SAMPLED_FOR_NAMES = 64


class TFRecordSource(FileSource):
    """`request` is None for payloads as bytes."""

    def __init__(self, files: Sequence[DataFile], request: Request | None, skip_damaged: int = 0) -> None:
        super().__init__(files)
        self.request, self._skip_damaged = request, skip_damaged
        self._known_keys: Keys | None = None  # Lets each file start from the keys that the last one found.

    @classmethod
    def open(
        cls,
        files: Files,
        features: FeatureSpec = None,
        raw: bool = False,
        skip_damaged: int = 0,
        storage_options: Any = None,
    ) -> TFRecordSource:
        if raw and features is not None:
            raise ValueError("raw=True gives each payload undecoded, so it takes no features")
        request = None if raw else Request.parse(features)
        return cls(
            find_files(files, NOT_TFRECORD, storage_options), request, whole_number(skip_damaged, "skip_damaged")
        )

    @property
    def _to_infer(self) -> list[str] | None:
        """The names whose features the scan must infer, or None for all."""
        if self.request is None:
            return []
        return None if self.request.rest else sorted(name for name, given in self.request.named.items() if not given)

    @property
    def index_key(self) -> Any:
        return "tfrecord", _INDEX_VERSION, self._to_infer, self._skip_damaged

    def compression(self, file: DataFile) -> str | None:
        return framing.detect_compression(file)

    def scan(self, file: DataFile, stream: BinaryIO, most: int | None) -> FileScan:
        wanted = self._to_infer
        summarizer = None if wanted == [] else Summarizer(file.path, wanted, self._known_keys)
        offsets, damaged, end, digest = [], [], 0, 0
        count, check_payloads = 0, bool(summarizer or self._skip_damaged)
        for found in framing.scan(stream, file.path, check_payloads):
            if isinstance(found, framing.Damage):
                damaged.append(str(found.error))
                if found.size is None or len(damaged) > self._skip_damaged:
                    raise self._too_damaged(found.error) if found.size else found.error
                continue
            if summarizer:
                with _placing(file, found):
                    summarizer.add(found.payloads, found.first, found.offsets)
                self._known_keys = summarizer.keys
            offsets.append(found.offsets)
            count, end, digest = count + len(found.offsets), found.end, found.digest
            if most is not None and count >= most:
                break
        summary = {"features": summarizer.summary() if summarizer else [], "damaged": damaged}
        return FileScan(np.concatenate([*offsets, [end]]), f"{digest:x}-{end}", summary)

    def _too_damaged(self, error: CorruptRecordError) -> CorruptRecordError:
        if self._skip_damaged:
            error.args = (f"{error}; that is more damage than skip_damaged={self._skip_damaged} allows",)
        return error

    @lazy
    def damaged(self) -> list[str]:
        found = [message for summary in self.index.summaries for message in summary["damaged"]]
        if len(found) > self._skip_damaged:
            raise self._too_damaged(CorruptRecordError(found[self._skip_damaged]))
        if found:
            warnings.warn(
                f"left out {len(found)} damaged record(s) or stretch(es); the first: {found[0]}", stacklevel=2
            )
        return found

    @lazy
    def seen(self) -> dict[str, Seen]:
        """What the scan saw of the features that it inferred."""
        return merge(summary["features"] for summary in self.index.summaries)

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
        _ = self.damaged
        self._check_lists_exist()
        return {}

    def decode(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        decoders = self._decoders
        payloads = self._payloads(ids)
        if self.request is None:
            return {"record": Column(payloads.objects())}
        if not self.features:
            raise RowError(0, "the records have no features; pass raw=True to read them as bytes")
        key = tuple(names)
        return (decoders.get(key) or decoders.setdefault(key, Decoder(self.features, names)))(payloads)

    def _payloads(self, ids: np.ndarray) -> Blobs:
        return framing.payloads(self.index.gather(ids))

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
        for ids in self.blocks("Looking for features") if unseen else ():
            try:
                present = locate(self._payloads(ids), Keys.for_names(unseen)).totals[:, PRESENT]
            except RowError as error:
                raise error.at(self.place(int(ids[error.row]))) from None
            unseen = [name for name, found in zip(unseen, present) if not found]
            if not unseen:
                return
        if unseen and len(self):
            raise unknown_feature(unseen[0], self._sampled_names(), Place(self.files[0].path))


@contextlib.contextmanager
def _placing(file: DataFile, chunk: framing.Chunk) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise error.at(Place(file.path, chunk.first + error.row, int(chunk.offsets[error.row]))) from None
