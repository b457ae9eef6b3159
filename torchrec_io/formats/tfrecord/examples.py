"""Features and columns from records that are serialized Examples, whatever kind of file holds them."""

from __future__ import annotations

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..._support.lazy import lazy
from ...columns.blobs import Blobs
from ...columns.column import Column, Columns
from ...columns.conform import shape_is_open
from ...errors import NotExampleError, Place, RowError, SchemaError, unknown_feature
from ...features import Feature, FeatureSpec, Request
from ...sources.reading import Ask
from ...storage.paths import DataFile
from ..files import FileSource
from .decode import Decoder
from .episodes import Episodes
from .infer import Seen, infer, merge
from .locate import FLAGS, IN_LISTS, MAX_COUNT, PRESENT, Keys, Located, keys_in, locate

_SAMPLED_FOR_NAMES = 64


def request_for(features: FeatureSpec, raw: bool) -> Request | None:
    if raw and features is not None:
        raise ValueError("raw=True gives each payload undecoded, so it takes no features")
    return None if raw else Request.parse(features)


class ExampleSource(FileSource):
    """`request` is None for payloads as bytes. A scan's summary has that of a `Summarizer` under `"features"`."""

    gives_examples = True
    """False for a format that is stored as Examples but gives other records, so that it has no use for payloads."""

    episodes_class = Episodes

    def __init__(self, files: Sequence[DataFile], request: Request | None) -> None:
        super().__init__(files)
        self.request = request

    @abstractmethod
    def _payloads(self, ids: np.ndarray) -> Blobs:
        """These records' bytes, checked for damage, in a buffer that ends in `SLACK`. Raises `RowError`."""

    @property
    def _to_infer(self) -> list[str] | None:
        """The names whose features the scan must infer, or None for all."""
        if self.request is None:
            return []
        return None if self.request.rest else sorted(name for name, given in self.request.named.items() if not given)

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
        decoders = self._decoders
        if self.request is None:
            return {"record": Column(self._payloads(ids).objects())}
        if not self.features:
            self._payloads(ids)  # Damage is reported first.
            raise RowError(0, "the records have no features; pass raw=True to read them as bytes", kind=NotExampleError)
        key = tuple(names)
        return self._decode_with(decoders.get(key) or decoders.setdefault(key, Decoder(self.features, names)), ids)

    def _decode_with(self, decoder: Decoder, ids: np.ndarray) -> Columns:
        return decoder(self._payloads(ids))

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

    def load_cut(self, ask: Ask) -> Columns:
        ids, names, cut = ask.ids, ask.names, ask.cut
        assert cut and names is not None
        key = next((known for known in list(self._episodes) if set(cut.names) <= set(known)), cut.names)
        if key not in self._episodes:
            sizes = {name: self.step_size(name) for name in cut.names}
            self._episodes.setdefault(key, self.episodes_class(self.features, sizes, len(self.files)))
        return self._episodes[key].read(self, ids, names, cut)

    def scan_lengths(self, name: str) -> Iterator[np.ndarray]:
        """Steps that are encoded one by one are counted without being decoded."""
        feature = self.features.get(name)
        if not (feature and feature.encoding and feature.shape[:1] == (None,) and self.step_size(name)):
            return super().scan_lengths(name)
        return (self._located(ids, [name]).spans[:, 0, 1] & 0xFFFFFFFF for ids in self.blocks(f"Measuring {name!r}"))

    def _located(self, ids: np.ndarray, names: list[str]) -> Located:
        return self.placing(ids, lambda: locate(self._payloads(ids), Keys.for_names(names)))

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
        unseen = [name for name in unseen if not self._is_known_to_exist(name)]
        if name := self._first_without(unseen, lambda totals: totals[:, PRESENT]):
            raise unknown_feature(name, self._sampled_names(), Place(self.files[0].path))

    def _is_known_to_exist(self, name: str) -> bool:
        return False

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
