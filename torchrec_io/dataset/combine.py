"""Datasets made of several."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from .._support.arguments import whole_number
from ..plan.mixing import Mix
from ..plan.order import DEFAULT_WINDOW
from ..plan.plan import Settings
from ..sources.base import Source
from ..sources.combined import Concatenated, Zipped
from ..sources.filled import concatenated_with_fill
from .base import Dataset


def zip(*datasets: Dataset) -> Dataset:
    """Record i has the features of record i of each dataset, however their files are cut. Unequal counts raise.

    >>> list(rio.zip(ds, ds.rename({"ids": "target", "label": "weight"})).features)
    ['ids', 'label', 'target', 'weight']
    """
    return _combined(datasets, "zip", Zipped)


def concat(*datasets: Dataset) -> Dataset:
    """The records of each dataset in turn. They must have the same features.

    >>> len(rio.concat(ds, ds.slice(0, 2)))
    8
    """
    return _combined(datasets, "concat", Concatenated)


def mix(
    datasets: Iterable[Dataset],
    weights: Sequence[float] | Mapping[int, Sequence[float]],
    seed: int | None = None,
    num_records: int | None = None,
    *,
    by: str | None = None,
    fill: bool = False,
) -> Dataset:
    """A shuffled pass of `num_records` (by default, as many as there are) drawn from the datasets by weight.

    Each dataset is read through a shuffled order of its own, and repeats nothing until it is used up, also from one
    epoch to the next. `seed` is as for `shuffle`.

    Args:
        weights: one for each dataset, or a schedule: for 0 and for later amounts drawn, the weights from there on.
        by: the weights and the schedule count this feature's values, such as tokens, instead of records.
        fill: let schemas differ. A feature `x` that some lack gains `x_present`. A last axis of unlike sizes is
            padded with zeros to the widest, and `x_width` has each record's own.

    >>> sum(int(record["label"] == 0) for record in rio.mix([ds.slice(0, 1), ds.slice(1)], [3, 1], num_records=8))
    6
    """
    parts = tuple(datasets)
    joined = _combined(parts, "mix", concatenated_with_fill if fill else Concatenated, allowed={"shuffle", "stream"})
    schedule = sorted(weights.items()) if isinstance(weights, Mapping) else [(0, weights)]
    if not schedule or schedule[0][0] != 0 or not schedule[-1][0] < math.inf:
        raise ValueError(f"a schedule of weights starts at 0, as in {{0: [9, 1], 1_000_000: [1, 1]}}, not {weights}")
    for _, own in schedule:
        if len(own) != len(parts) or not all(0 <= weight < math.inf for weight in own) or not sum(own):
            raise ValueError(f"mix needs a weight of 0 or more for each of {len(parts)} datasets, not all 0: {own}")
    if not isinstance(by, str | None):
        raise TypeError(f"`by` is the name of one feature, not {by!r}")
    (_, first), *later = ((float(key), tuple(map(float, own))) for key, own in schedule)
    count = None if num_records is None else whole_number(num_records, "num_records")
    seeds = tuple(given for part in parts for given in part._pipeline.settings.seeds)
    settings = Settings(mix=Mix(first, count, by, tuple(later)), seeds=seeds)
    streams = [part._pipeline.settings for part in parts if part._pipeline.is_streamed]
    window = min((stream.window_bytes or DEFAULT_WINDOW for stream in streams), default=DEFAULT_WINDOW)
    mixed = joined._with(settings=settings, parts=joined.source.parents, is_streamed=False)
    mixed = mixed.shuffle(seed=seed, window_bytes=window)
    return mixed._set(laps=None, spanning=True, streams=joined.source.is_stream) if streams else mixed


def _combined(
    datasets: Sequence[Dataset], method: str, kind: Callable[..., Source], allowed: Iterable[str] = ()
) -> Dataset:
    if not datasets or not all(isinstance(dataset, Dataset) for dataset in datasets):
        raise TypeError(f"{method} takes torchrec_io datasets, not {[type(dataset).__name__ for dataset in datasets]}")
    for dataset in datasets:
        stages = dataset._stages()
        if "stream" in stages and "stream" not in allowed:
            raise ValueError(f"{method}() cannot come after stream(). Write mix(), or {method}(...).shuffle().repeat()")
        for stage in sorted(stages.difference(allowed, ["repeat"] * ("stream" in stages))):
            right = "one mix of all the datasets" if stage == "mix" else f"{method}(...).{stage}(...)"
            raise ValueError(f"{method}() cannot come after {stage}(). Write {right}")
    pipelines = [dataset._pipeline for dataset in datasets]
    if len({(pipeline.rank, pipeline.peers, pipeline.tail, pipeline.workers) for pipeline in pipelines}) > 1:
        raise ValueError(f"{method}() cannot come after shard(). Write {method}(...).shard(...)")
    # One part's threads must not run another's maps.
    threads = [pipeline.threads for pipeline in pipelines if pipeline.threads is not None or pipeline.has_maps]
    leader = max(datasets, key=lambda d: d._passes.choice.position.epoch if d._passes.choice else -1)
    return leader._with(
        source=kind(*(dataset.source for dataset in datasets)),
        settings=Settings(),
        threads=None if None in threads else min(threads, default=None),  # type: ignore[type-var]
    )
