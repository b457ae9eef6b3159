"""`Dataset.cache`: the shards that a source's records become, written once by whoever asks for them."""

from __future__ import annotations

import collections
import contextlib
import errno
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._support.generators import kept_generators
from .._support.progress import progress_bar
from ..columns.column import Columns
from ..errors import CorruptRecordError, Place, SchemaError
from ..features import Feature, Request, inferred
from ..formats.tfrecord import framing
from ..formats.tfrecord.finding import find_tfrecords
from ..formats.tfrecord.source import TFRecordSource
from ..sources.base import Source, digest
from ..storage.claims import LEASE, LOCK, Claims, claims_in
from ..storage.folders import Folder, folder_at
from .examples import AsDeclared, Encoded, in_cache, shaped
from .inputs import PARTS, Block, Records, block_of, block_size, size_of, threads_for
from .manifest import Manifest
from .results import Guess, Guesses
from .sample import Summary, difference, sample_ids, summary_of
from .sifting import sifted
from .workers import Spread, Workers

if TYPE_CHECKING:
    from ..runtime.pipeline import Pipeline

MANIFEST, _PLAN, _MISSING = "cache.json", ".cache.plan", ".cache.missing-"
_SHARD_BYTES = 128 << 20
_RANDOM = "a cache would repeat one draw in every epoch. Write ds.cache(path).map(fn) for the random step"


class CachedSource(TFRecordSource):
    names_of_classes: dict[str, list[str]]

    @property
    def class_names(self) -> dict[str, list[str]]:
        return self.names_of_classes


def cached(
    pipeline: Pipeline,
    path: str | os.PathLike[str],
    num_workers: int,
    executor: Executor | None,
    storage_options: Mapping[str, object] | None,
) -> Source:
    source = pipeline.source
    if source.randomness:
        raise ValueError(
            f"cache() cannot come after a random {'transform' if not source.has_maps else 'map'}: {_RANDOM}"
        )
    workers = Workers(num_workers, executor, threads_for(source, pipeline))
    cache = _Cache(folder_at(path, storage_options), Records(sifted(source)), storage_options)
    with kept_generators():  # The run that writes a cache must draw what later runs do.
        found = cache.completed(workers, _own_start(pipeline))
    found.names_of_classes = {name: classes for name, classes in source.class_names.items() if name in found.features}
    return found


def _own_start(pipeline: Pipeline) -> float:
    """Ranks begin far apart, so that they seldom ask for the same shard."""
    from ..runtime.starting import own_rank  # It needs torch, which the command line does without.

    with contextlib.suppress(RuntimeError):
        rank, world = own_rank()
        return rank / world
    return 0


def _block(ids: list[int]) -> Block:
    return Block(np.array(ids, np.int64), np.array(ids, np.int64))


class _Cache:
    def __init__(self, folder: Folder, reader: Records, storage_options: Mapping[str, object] | None) -> None:
        self._folder, self._reader, self._options = folder, reader, storage_options

    def completed(self, workers: Workers, start: float) -> CachedSource:
        manifest = self._checked()
        listed = self._folder.names()
        if manifest.num_records is None or not listed.issuperset(manifest.names):
            with claims_in(self._folder) as claims:
                _Writing(self._folder, manifest, claims).run(
                    AsDeclared(self._reader, manifest.features), workers, start
                )
                manifest = self._finished(manifest, claims)
            self._tidy(manifest)
        source = self._open(manifest)
        if len(source) != manifest.num_records:
            cause = f"the cache has {len(source)} records, but {manifest.num_records} were written; delete the folder"
            raise CorruptRecordError(f"{cause} to have it written again", Place(self._folder.title))
        return source

    def _checked(self) -> Manifest:
        """The folder's manifest, which is first written if it has none. Raises unless it is of these records."""
        source, folder = self._reader.source, self._folder
        listed, fresh = folder.names(), None
        if not (manifest := self._stored()):
            if foreign := sorted(name for name in listed if name[0] != "." and name != "lost+found"):
                cause = f"a cache needs a folder of its own, but this one holds {foreign[:3]}; give a new or empty one"
                raise FileExistsError(errno.EEXIST, cause, folder.title)
            fresh = self._planned()
            folder.add(_PLAN, [fresh.dumps()])
            manifest = self._stored() or fresh
        if (manifest.fingerprint, manifest.source_records) != (source.fingerprint, len(source)):
            raise self._stale("it was made from other data, or from another subset of it")
        if fresh and fresh.sample_ids == manifest.sample_ids:
            sample = fresh.sample
        else:
            sample = self._summary(self._read(manifest.sample_ids))
        if found := difference(manifest.sample, sample):
            cause = f"a sample of the records now has {found}, so a map or the features were edited, or a map is random"
            raise self._stale(cause, " A random map belongs after cache().")
        return manifest

    def _stale(self, cause: str, more: str = "") -> ValueError:
        fix = "Delete the folder to have it written again, or give cache() another path."
        return ValueError(f"the cache at {self._folder.title!r} is stale: {cause}. {fix}{more}")

    def _stored(self) -> Manifest | None:
        for name in (MANIFEST, _PLAN, MANIFEST):  # Another process may complete it meanwhile.
            if (data := self._folder.read(name)) is not None:
                if not (manifest := Manifest.loads(data)):
                    cause = f"its {name} is damaged, or is not from this version of cache(); give a new or empty folder"
                    raise FileExistsError(errno.EEXIST, cause, self._folder.title)
                return manifest
        return None

    def _read(self, ids: list[int]) -> Columns:
        return self._reader.read(_block(ids)) if ids else {}

    def _summary(self, columns: Columns) -> Summary:
        return summary_of(columns, self._reader.known(columns))

    def _planned(self) -> Manifest:
        """Every process works out the same. It raises if the sample cannot be stored, and so leaves no trace."""
        source = self._reader.source
        ids = sample_ids(len(source))
        sample = self._summary(columns := self._read(ids))
        if source.has_maps and (found := difference(sample, self._summary(self._read(ids)))):
            raise ValueError(f"a map before cache() is random, since a second run gives {found}, and {_RANDOM}")
        made = size_of(columns) / max(len(ids), 1)
        block = block_size(self._reader, made)
        blocks = -(-len(source) // block)
        per_shard = max(int(min(blocks / PARTS, _SHARD_BYTES / max(made * block, 1))), 1)
        later = (self._reader.read(block_of(at, min(at + block, len(source)))) for at in range(0, len(source), block))
        found_features = Guesses.first(map(self._guessed, itertools.chain([columns], later)))
        features = {name: guess.feature for name, guess in found_features.items()}
        if not len(source):
            features = {name: in_cache(one) for name, one in source.features.items() if not isinstance(one.shape, str)}
        for name in features:
            if not isinstance(name, str):
                raise SchemaError(f"feature names must be str, not {name!r}", source.place(0))
        AsDeclared(self._reader, features).encoded(_block(ids), columns)
        exact = [(name, one["digest"]) for name, one in sample.items()]
        key = digest(source.fingerprint, block, per_shard, features, exact)[:8]
        return Manifest(key, source.fingerprint, len(source), block, per_shard, features, ids, sample)

    def _guessed(self, columns: Columns) -> Guesses:
        found = Guesses.of(columns, self._reader.known(columns), "float64")
        return Guesses({n: Guess(*guess[:2], in_cache(shaped(guess, columns[n]))) for n, guess in found.items()})

    def _finished(self, plan: Manifest, claims: Claims) -> Manifest:
        """One process saves the index and then the manifest, which marks the cache as complete."""
        folder, number = self._folder, len(plan.names)
        while not folder.has(MANIFEST) and not claims.take(number):
            time.sleep(claims.pause)
        if not folder.has(MANIFEST):
            claims.keep()
            listed, features = folder.names(), dict(plan.features)
            for place, name in enumerate(features):
                if f"{_MISSING}{plan.key}-{place}" in listed:
                    features[name] = inferred(replace(features[name], optional=True))
            source = self._open(plan := replace(plan, features=features))
            source.save_index()
            folder.add(MANIFEST, [replace(plan, num_records=len(source)).dumps()])
        manifest = self._stored()
        if not manifest or manifest.key != plan.key:
            raise self._stale("another run has written other records to it meanwhile")
        return manifest

    def _tidy(self, manifest: Manifest) -> None:
        """Remove what served the writing, and what killed runs have left."""
        own = rf"\.(cache-{manifest.key}-\d+-of-\d+\.tfrecord|cache\.json|\.cache\..*)\.[0-9a-f]{{8}}\.part"
        numbered = rf"({re.escape(LEASE)}|{re.escape(_MISSING)}{manifest.key}-)\d+"
        is_left = re.compile("|".join([own, numbered, re.escape(LOCK), re.escape(_PLAN)])).fullmatch
        with contextlib.suppress(OSError):
            for name in filter(is_left, self._folder.names()):
                self._folder.remove(name)

    def _open(self, manifest: Manifest) -> CachedSource:
        files = find_tfrecords(list(map(self._folder.path, manifest.names)), self._options)
        features: dict[str, Feature | None] = dict(manifest.features)
        return CachedSource(files, Request(features, not features))


class _Writing:
    """Writes the shards that nobody else has claimed, and waits for the others."""

    def __init__(self, folder: Folder, manifest: Manifest, claims: Claims) -> None:
        self._folder, self._manifest, self._claims, self._names = folder, manifest, claims, manifest.names
        self._left = dict.fromkeys(range(len(self._names)))
        self._missing: set[str] = set()
        self._progress: Any = None

    def run(self, encode: Callable[[Block], Encoded], workers: Workers, start: float) -> None:
        first = int(start * len(self._names))
        self._left = dict.fromkeys([*range(first, len(self._names)), *range(first)])
        with (
            workers.running(encode) as spread,
            progress_bar("Caching", self._manifest.source_records, " records") as self._progress,
        ):
            while self._look():
                if not self._write_unclaimed(spread):
                    time.sleep(self._claims.pause)

    def _look(self) -> bool:
        """Whether any shard is still to be written."""
        listed = self._folder.names()
        for shard in [shard for shard in self._left if self._names[shard] in listed]:
            self._count(shard)
        return bool(self._left)

    def _count(self, shard: int) -> None:
        del self._left[shard]
        self._progress.update(len(self._manifest.records_of(shard)))

    def _write_unclaimed(self, spread: Spread[Encoded]) -> bool:
        """Shards are claimed only as the workers run out of tasks. Returns whether any was."""
        manifest, claimed = self._manifest, collections.deque[int]()

        def tasks() -> Iterator[Block]:
            for shard in list(self._left):
                if self._claim(shard):
                    claimed.append(shard)
                    yield from manifest.blocks_of(shard)

        results, before = spread(tasks()), len(self._left)
        for first in results:
            shard = claimed.popleft()
            others = itertools.islice(results, len(manifest.records_of(shard)[:: manifest.block]) - 1)
            self._write(shard, itertools.chain([first], others))
        for shard in claimed:  # That of a source without records.
            self._write(shard, iter(()))
        return len(self._left) < before

    def _claim(self, shard: int) -> bool:
        name = self._names[shard]
        if not self._folder.has(name):
            if not self._claims.take(shard):
                return False
            if not self._folder.has(name):
                return True
            self._claims.release(shard)
        self._count(shard)
        return False

    def _write(self, shard: int, results: Iterator[Encoded]) -> None:
        def pieces() -> Iterator[Any]:
            for encoded in results:
                for name in encoded.missing - self._missing:
                    self._folder.add(f"{_MISSING}{self._manifest.key}-{list(self._manifest.features).index(name)}", [])
                self._missing |= encoded.missing
                yield from (framing.frame(payloads).data for payloads in encoded.payloads)
                self._claims.keep()
                self._progress.update(encoded.size)

        self._folder.add(self._names[shard], pieces())
        self._claims.release(shard)
        del self._left[shard]
