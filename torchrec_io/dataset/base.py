"""`Dataset`: the methods that every format shares."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from .._support.arguments import whole_number
from ..collate import PLAIN, PadCollate
from ..columns.column import to_records
from ..columns.packing import Packing
from ..errors import Place
from ..features import Feature, FeatureSpec, Request, Schema, as_names
from ..plan.buckets import TokenBudget
from ..plan.order import DEFAULT_WINDOW
from ..plan.position import Position
from ..plan.steps import TAILS, Tail
from ..runtime import working
from ..runtime.fetchers import stand_in
from ..runtime.iterator import items_of, read_blocks
from ..runtime.passes import Choice, Passes
from ..runtime.pipeline import Pipeline
from ..runtime.ranks import group_members
from ..runtime.starting import Start, length_of, note_restored, own_position, own_rank, refuse_second_sharding, saved_of
from ..runtime.steering import saved_in, state_of
from ..sources.base import IndexPath, Source
from ..sources.intact import without_broken_files
from ..sources.maps import Map, Mapped
from ..sources.naming import Enumerated, Renamed
from ..sources.subsets import Filter, LengthFilter, Slice, Split
from ..sources.transformed import Transform, Transformed
from ..sources.windows import Windowing, Windows
from .indexed import IndexedDataset

if TYPE_CHECKING:
    from concurrent.futures import Executor

    import pandas
    import pyarrow
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from ..explore.description import Description

_BATCHING = ("pack", "batch")
_ORDERING = ("stream", "mix", "shuffle", "repeat", "shard", *_BATCHING)

_WITHOUT_INDEX = {"shuffle": "ds.stream(seed, window_bytes)", "stream": "it once", "cache": "ds.cache(...).stream()"}


class Dataset(IterableDataset[Any]):
    """Records that split themselves among ranks and workers: each once, with all ranks in step.

    Choose and transform records, then shuffle, then pack or batch. Each method returns a new dataset unless it says
    otherwise.

    Example:
        >>> batch = next(iter(ds.filter_length("ids", min=2).batch(2)))
        >>> batch["ids"].tolist(), batch["ids_length"].tolist()
        ([[1, 2, 0], [1, 2, 3]], [2, 3])
    """

    def __init__(self, source: Source | Pipeline) -> None:
        self._pipeline = source if isinstance(source, Pipeline) else Pipeline(source)
        self._passes = Passes()

    # What is in it

    @property
    def source(self) -> Source:
        """The records by number, before any shuffling or batching."""
        return self._pipeline.source

    @property
    def features(self) -> dict[str, Feature]:
        """The schema. Pass it as `features` to give another split the same one."""
        return Schema(self.source.features)

    @property
    def num_records(self) -> int:
        """The records of one lap over the data, on all ranks together."""
        if self._pipeline.settings.streams:
            raise TypeError("a stream has no index, so its records have not been counted")
        return self._pipeline.plan.order.layout.count

    @property
    def damaged(self) -> list[str]:
        """The place and cause of everything that `skip_damaged` left out of the files."""
        return [message for source in dict.fromkeys(self._sources_with("damaged")) for message in source.damaged]

    @property
    def class_names(self) -> dict[str, list[str]]:
        """For each class label of TFDS data, the name of each class, or its number if it has none."""
        return self.source.class_names

    @property
    def info(self) -> dict[str, Any]:
        """The content of `dataset_info.json`, for TFDS data. Of several datasets, it is the first's."""
        for source in self._sources_with("info"):
            return source.info
        raise AttributeError("only data from a TFDS directory has `info`")

    def _sources_with(self, attribute: str) -> Iterator[Any]:
        return (source for source in self.source.lineage() if hasattr(type(source), attribute))

    def __len__(self) -> int:
        """The items that one whole pass yields on this rank."""
        return length_of(self._pipeline, self._passes)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(
            "this dataset is an iterable whose len() counts one rank's items. Use .indexed() to get records by "
            "number, and .split([0.9, 0.1]) or .slice(start, stop) for subsets."
        )

    def head(self, n: int = 5) -> list[Any]:
        """The first `n` records in the files' order, whatever the rank, shuffling or batching."""
        source = self.source.preview(whole_number(n, "n"))
        ids = np.arange(min(n, len(source)))
        return to_records(source.read(ids)) if len(ids) else []

    def place(self, number: int) -> Place | None:
        """The file, and the record and byte offset in it, of a number such as `Loader.records_at` gives.

        >>> ds.place(1).record
        1
        """
        if whole_number(number, "number") >= len(self.source):
            raise IndexError(f"there is no record {number}, since there are {len(self.source)}")
        return self.source.place(int(number))

    def indexed(self) -> IndexedDataset:
        """A map-style dataset over all the records, for samplers."""
        advice = "ds.indexed(), and leave order and batches to the DataLoader. For the Hugging Face Trainer, give"
        self._refuse_after("indexed", _ORDERING, f"{advice} the dataset as it is to torchrec_io.huggingface.Trainer")
        return IndexedDataset(self.source)

    def describe(
        self, sample: int | None = 10_000, *, batch_size: int = 32, max_tokens: int | None = None
    ) -> Description:
        """Statistics for each feature, from up to `sample` records, or from all of them if it is None.

        The sample is drawn at random, or is the first records while there is no index. The share of padding is worked
        out for batches of `batch_size` and of `max_tokens`, which by default holds about as many records. Each
        feature's `per_dimension` has its `mean`, `std`, `q01` and `q99` as arrays, for normalising.
        """
        from ..explore.statistics import describe

        return describe(self.source, sample, batch_size, max_tokens)

    def to_arrow(self) -> pyarrow.Table:
        """All the records in the files' order, whatever the rank, as an Arrow table with nulls for missing values.

        Arrays become lists, with a level for each axis. It needs the `tables` extra.

        >>> ds.slice(0, 2).to_arrow().to_pydict()
        {'ids': [[1], [1, 2]], 'label': [0, 1]}
        """
        self._refuse_after("to_arrow", _ORDERING, "ds.to_arrow() before it; a table has every record once, in order")
        from ..explore.arrow import to_arrow

        return to_arrow(self.source)

    def to_pandas(self) -> pandas.DataFrame:
        """All the records in the files' order, whatever the rank, as a `DataFrame` with nulls for missing values.

        Integers stay integers among nulls, and an array is one cell. It needs the `tables` extra.

        >>> ds.slice(0, 2).to_pandas()
              ids  label
        0     [1]      0
        1  [1, 2]      1
        """
        self._refuse_after("to_pandas", _ORDERING, "ds.to_pandas() before it; a table has every record once, in order")
        from ..explore.frames import to_pandas

        return to_pandas(self.source)

    def save_index(self, path: IndexPath | None = None, storage_options: Mapping[str, Any] | None = None) -> list[str]:
        """Write the index, so that other machines start without a scan. Returns the paths written.

        Args:
            path: a file or a folder, local or a URL, which datasets then take as `index=`. By default the index goes
                beside the data, where they find it by themselves.
            storage_options: for fsspec, if `path` needs others than the data does.
        """
        leaves = {id(leaf): leaf for leaf in self.source.leaves()}.values()
        return list(dict.fromkeys(written for leaf in leaves for written in leaf.save_index(path, storage_options)))

    def __repr__(self) -> str:
        from ..explore.view import as_text

        return as_text(self.source, type(self).__name__, self._pipeline.settings)

    def _repr_html_(self) -> str:
        from ..explore.view import as_html

        return as_html(self.source, type(self).__name__, self._pipeline.settings)

    # Choosing and transforming records

    def map(
        self,
        fn: Callable[..., Any] | Transform,
        rng: bool | Literal["global"] = False,
        *,
        batched: bool = False,
        only: Iterable[str] | None = None,
        features: FeatureSpec = None,
    ) -> Dataset:
        """Apply a function or a transform to each record, or after `pack` or `batch` a function to each result.

        Args:
            rng: with True, the call is `fn(x, generator)`. With `"global"`, the generators of torch, NumPy and Python
                are seeded for each call and put back afterwards. Either way the numbers follow from the seed, the pass
                and the position, so a resumed run draws the same on any number of workers.
            batched: `fn` takes and returns a dict of lists, with an entry for each of several records.
            only: `fn` sees just these features, and its result is merged in. The others stay as they are.
            features: the schema of the result, so that fixed shapes gain no `_length` or `_shape` key.
        """
        if rng not in (False, True, "global"):
            raise ValueError(f"rng must be True, False or 'global', not {rng!r}")
        has_options = batched or only is not None or features is not None
        if isinstance(fn, Transform):
            self._refuse_after("map", _BATCHING, "ds.map(transform).batch(...), since a transform works on records")
            if rng or has_options:
                raise ValueError("a transform knows its features and draws its own numbers, so map takes no option")
            source, parts = without_broken_files(self.source, fn.images, self._pipeline.parts)
            return self._with(source=Transformed(source, fn), parts=parts)
        if not callable(fn):
            raise TypeError(f"map needs a function, not {fn!r}")
        if self._stages() & set(_BATCHING):
            if has_options:
                raise ValueError("`batched`, `only` and `features` are for a map before pack() and batch()")
            return self._with(maps=(*self._pipeline.maps, Map(fn, rng, (1 << 32) + len(self._pipeline.maps))))
        if only is not None and not (only := as_names(only)):
            raise ValueError("`only` needs at least one feature")
        return self._with(source=Mapped(self.source, Map(fn, rng), batched, only, Request.parse(features)))

    def filter(self, fn: Callable[[Any], Any], features: Iterable[str] | None = None) -> Dataset:
        """The records for which `fn` is true, worked out in one scan that decodes only `features` if given.

        Every rank makes that scan, so `fn` must not be random.
        """
        self._refuse_after("filter", ("stream", "mix", *_BATCHING))
        return self._with(source=Filter(self.source, fn, None if features is None else as_names(features)))

    def filter_length(self, name: str, min: int | None = None, max: int | None = None) -> Dataset:
        """The records in which the length of feature `name` is from `min` to `max`, both included."""
        self._refuse_after("filter_length", ("stream", "mix", *_BATCHING))
        return self._with(source=LengthFilter(self.source, name, min or 0, math.inf if max is None else max))

    def slice(self, start: int | None = None, stop: int | None = None, step: int | None = None) -> Dataset:
        """The records `[start:stop:step]`, as for a list."""
        self._refuse_after("slice", _ORDERING)
        return self._with(source=Slice(self.source, slice(start, stop, step)))

    def split(self, fractions: Sequence[float], seed: int = 0) -> list[Dataset]:
        """Disjoint random subsets that together hold every record. They are the same in every run and on every rank."""
        self._refuse_after("split", _ORDERING)
        if any(not fraction >= 0 for fraction in fractions) or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
            raise ValueError(f"fractions must not be negative and must add up to 1, but they are {list(fractions)}")
        edges, seed = [0, *itertools.accumulate(fractions[:-1]), 1], whole_number(seed, "seed", None)
        return [self._with(source=Split(self.source, low, high, seed)) for low, high in itertools.pairwise(edges)]

    def rename(self, mapping: Mapping[str, str]) -> Dataset:
        """Give features new names, as `{old: new}`."""
        self._refuse_after("rename", _BATCHING)
        return self._with(source=Renamed(self.source, mapping))

    def enumerate(self, name: str = "index") -> Dataset:
        """Add each record's number, which lets results be put back in order after shuffling or bucketing."""
        self._refuse_after("enumerate", ("stream", "mix", "shuffle", "repeat", *_BATCHING))
        return self._with(source=Enumerated(self.source, name))

    def windows(
        self,
        size: int | Mapping[str, tuple[int, int]],
        stride: int = 1,
        over: str | Iterable[str] = "steps/",
        *,
        pad: Literal["start", "end", "both"] | None = None,
        goal: str | Iterable[str] | None = None,
    ) -> Dataset:
        """Make each window of `size` steps of an episode a record.

        Args:
            size: or for each prefix its first and last step round the window's own, such as `(-1, 0)`. Records then
                have that `step` and a mask for each prefix, and other features in `over` give just their value there.
            stride: the steps from one window's start to the next.
            over: the prefix (or prefixes) of the features whose first axis is the steps. Other features are repeated.
            pad: `"start"`, `"end"` or `"both"` adds the windows that reach past that edge of the episode. They repeat
                the step at the edge, and `steps_mask` is false there.
            goal: the prefix (or prefixes) of the features `x` that gain an `x_goal`: their value at a later step,
                `goal_step`, which is drawn anew in each pass.

        >>> [window["ids"].tolist() for window in ds.slice(2, 3).windows({"ids": (-1, 0)}, pad="both")]
        [[1, 1], [1, 2], [2, 3]]
        """
        self._refuse_after("windows", _ORDERING)
        return self._with(source=Windows(self.source, Windowing.parse(size, stride, over, pad, goal)))

    def cache(
        self,
        path: str | os.PathLike[str],
        *,
        num_workers: int = 0,
        executor: Executor | None = None,
        storage_options: Mapping[str, object] | None = None,
    ) -> Dataset:
        """The result of all subsets and maps so far, written once as TFRecord shards in a folder or at a URL.

        The call returns when they are complete. All processes that make it share the work, and a killed run goes on
        where it stopped. It raises if the data has changed since, or if the maps give other results on a sample.
        A map before it may drop a record by returning None, and a batched one may change the number of rows.

        Args:
            num_workers: how many processes read, map and encode. With `executor`, how many workers that has.
            executor: does that work instead, such as a Dask client's `get_executor()`.
            storage_options: for fsspec, if `path` is a URL.

        Example:
            >>> odd = ds.map(lambda record: record if record["label"] % 2 else None).cache("odd")
            >>> next(iter(odd.batch(3)))["label"].tolist()
            [1, 3, 5]
        """
        from .. import convert

        self._refuse_after("cache", ("stream", "mix", *_BATCHING))
        return self._with(source=convert.cached(self._pipeline, path, num_workers, executor, storage_options))

    # Order and batches

    def shuffle(
        self, buffer_size: None = None, *, seed: int | None = None, window_bytes: int | None = DEFAULT_WINDOW
    ) -> Dataset:
        """A new order for every pass.

        Without a seed, a chain that is built again goes on to new orders. With one, which all ranks must share, it
        starts again from the first. Either way a script gives the same orders each time that it is run.

        Data that fits in `window_bytes` (or any data, if it is None) is shuffled perfectly. For more, blocks are
        shuffled and then the records within each window, which keeps reads from the disk large. There is no buffer,
        so a `buffer_size` is refused.
        """
        if buffer_size is not None:
            raise TypeError(
                f"shuffle() takes no buffer size, since it shuffles all the data. Write shuffle(), or "
                f"shuffle(seed={buffer_size!r}) if that was meant as a seed."
            )
        self._refuse_after("shuffle", ("stream", "repeat", *_BATCHING))
        window_bytes = None if window_bytes is None else whole_number(window_bytes, "window_bytes", 1)
        given = () if seed is None else (whole_number(seed, "seed", None),)
        seeds = self._pipeline.settings.seeds + given
        return self._set(shuffled=True, seed=sum(given), seeds=seeds, window_bytes=window_bytes)

    def stream(self, seed: int | None = None, window_bytes: int = DEFAULT_WINDOW) -> Dataset:
        """Shuffled records without end, which start at once, with no index. It has no `len`.

        Each lap deals the files to the ranks anew, and a rank shuffles `window_bytes` from many of its files at a time.
        The schema is that of `features` or of the first records, and a later one that does not fit raises. A state
        resumes exactly on as many ranks as saved it. `seed` is as for `shuffle`.

        >>> import itertools
        >>> [len(batch["label"]) for batch in itertools.islice(ds.stream().batch(4), 3)]
        [4, 4, 4]
        """
        self._refuse_after("stream", ("stream", "repeat", *_BATCHING))
        parts = tuple(part.streamed() for part in self._pipeline.parts)
        if parts and self.source.parents != self._pipeline.parts:
            raise ValueError("stream() cannot come after a step that follows mix(). Write mix(...).stream().map(...)")
        source = self.source.remade(parents=parts) if parts else self.source.streamed()
        shuffled = self.shuffle(seed=seed, window_bytes=whole_number(window_bytes, "window_bytes", 1))
        if seed is None and self._pipeline.settings.shuffled:
            shuffled = shuffled._set(seed=self._pipeline.settings.seed)
        settings = replace(shuffled._pipeline.settings, laps=None, spanning=True, streams=source.is_stream)
        return self._with(source=source, parts=parts, settings=settings, is_streamed=True)

    def pack(
        self,
        feature: str | Iterable[str],
        size: int,
        *,
        split: bool = False,
        pad_value: float = 0,
        labels: bool = False,
        mask: str | Iterable[str] | None = None,
    ) -> Dataset:
        """Pack the sequences of a feature `x` (or of several that are equally long) into rows of `size`.

        Rows gain `x_length`, `x_segment_ids` (from 1; 0 is padding), `x_positions`, and the `x_cu_seqlens` and
        `x_max_seqlen` that variable-length attention takes. Other features get an entry for each sequence. A sequence
        longer than a row raises, unless `split` lets it be cut.

        Args:
            labels: give just the arguments of a transformers causal model instead, so that `model(**batch).loss` is
                that of the separate sequences. The data's `labels`, `completion_mask`, `assistant_masks`, `loss_mask`,
                `prompt_mask` and `prompt_length` are honoured, and a feature that looks like another mask raises.
            mask: with `labels`, the only features to honour. One of another name is true for the tokens to learn.

        >>> batch = next(iter(ds.slice(1, 3).pack("ids", 6, labels=True).batch(1)))
        >>> batch["input_ids"].tolist(), batch["labels"].tolist()
        ([[1, 2, 3, 1, 2, 0]], [[-100, 2, 3, -100, 2, -100]])
        """
        self._refuse_after("pack", _BATCHING)
        return self._packed(Packing(as_names(feature), whole_number(size, "size", 1), split, pad_value), labels, mask)

    def chunk(
        self,
        feature: str | Iterable[str],
        size: int,
        eos: int | None = None,
        *,
        labels: bool = False,
        mask: str | Iterable[str] | None = None,
    ) -> Dataset:
        """Join the sequences of a feature, each followed by `eos` if that is given, and cut full rows of `size`.

        Rows gain the keys that `pack` gives them. After `shuffle`, the cuts fall elsewhere in each epoch. Only the end
        of a pass is dropped, which is less than one row for each rank. `labels` and `mask` are as for `pack`.

        >>> [row["ids"].tolist() for row in ds.slice(0, 3).chunk("ids", 4, eos=0)]
        [[1, 0, 1, 2], [0, 1, 2, 3]]
        """
        self._refuse_after("chunk", _BATCHING)
        eos = None if eos is None else whole_number(eos, "eos", None)
        return self._packed(
            Packing(as_names(feature), whole_number(size, "size", 1), joins=True, eos=eos), labels, mask
        )

    def _packed(self, packing: Packing, labels: bool, mask: str | Iterable[str] | None) -> Dataset:
        if not isinstance(labels, bool | np.bool_):
            raise TypeError(
                f"labels is True or False. To choose the tokens to learn, write labels=True, mask={labels!r}"
            )
        if mask is not None and not labels:
            raise ValueError("`mask` chooses the labels, so it goes with labels=True")
        return self._set(packing=replace(packing, labels=bool(labels), masks=None if mask is None else as_names(mask)))

    def batch(
        self,
        size: int | None = None,
        drop_last: bool = False,
        *,
        max_tokens: int | Mapping[str, int] | None = None,
        by: str | Iterable[str] | None = None,
        rows_multiple_of: int = 1,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pad_value: float | Mapping[str, float] = 0,
        side: Literal["right", "left"] = "right",
        multiple_of: int = 1,
        pad_to: int | Mapping[str, int] | None = None,
        truncate: bool = False,
        masks: bool = False,
        layout: Literal["padded", "jagged"] = "padded",
    ) -> Dataset:
        """Padded batches of `size` records, or of as many similarly long ones as fit in `max_tokens`.

        All ranks get the same number of batches: the last ones are made smaller, and nothing is dropped or repeated.

        Args:
            drop_last: drop the last records instead, so that every batch has `size` rows.
            max_tokens: the most rows times padded length of the feature (or each feature) `by`, or a dict of limits
                by feature. A record over the limit is a batch of its own. If `by` is a stored number, such as a
                duration, that is the length, and no map runs to find it.
            rows_multiple_of: round the rows of a token batch down to a multiple of this, where that leaves any.
            collate_fn: makes each batch from the list of its records, in place of padding.
            pad_value, side, multiple_of, pad_to, truncate, masks, layout: how to pad, as for `PadCollate`.
        """
        if self._pipeline.collate:
            raise ValueError("the dataset is batched already; call batch() once")
        if self._pipeline.maps:
            raise ValueError("map() between pack() and batch() is not supported. Write ds.pack(...).batch(...).map(fn)")
        if side == "left" and self._pipeline.settings.packing:
            raise ValueError("packed rows are padded on the right, so side='left' goes with neither pack() nor chunk()")
        if (size is None) == (max_tokens is None):
            raise ValueError("give batch() either a size or max_tokens")
        if max_tokens is None:
            if by is not None or rows_multiple_of != 1:
                raise ValueError("`by` and `rows_multiple_of` go with max_tokens, not with a size")
            chosen: dict[str, Any] = {"batch_size": whole_number(size, "size", 1), "drop_last": bool(drop_last)}
        else:
            if drop_last or self._pipeline.settings.packing:
                raise ValueError("max_tokens goes with neither drop_last nor pack(); give batch() a size")
            if isinstance(max_tokens, Mapping) == (by is not None):
                raise ValueError("write batch(max_tokens=n, by=name) or batch(max_tokens={name: n})")
            limits = max_tokens if isinstance(max_tokens, Mapping) else dict.fromkeys(as_names(by or ()), max_tokens)
            if not limits:
                raise ValueError("max_tokens needs at least one feature")
            checked = tuple((name, whole_number(limit, "max_tokens", 1)) for name, limit in limits.items())
            chosen = {"budget": TokenBudget(checked, whole_number(rows_multiple_of, "rows_multiple_of", 1))}
        collate = PadCollate(None, pad_value, side, multiple_of, pad_to, truncate, masks, layout)
        batched = self._with(
            settings=replace(self._pipeline.settings, **chosen), collate=collate, listed=bool(collate_fn)
        )
        if collate_fn and collate.padding != PLAIN.padding:
            raise ValueError("collate_fn makes the batches, so the options for padding would do nothing")
        return batched.map(collate_fn) if collate_fn else batched

    def repeat(self, times: int | None = None) -> Dataset:
        """Several laps over the data as one pass, each in a new order if shuffled. With None it never ends."""
        settings = self._pipeline.settings
        times = None if times is None else whole_number(times, "times")
        if settings.laps != 1 and settings.spanning and self._pipeline.collate:
            raise ValueError("call repeat() either before batch() or after it, not both")
        laps = 0 if 0 in (times, settings.laps) else None if None in (times, settings.laps) else times * settings.laps  # type: ignore[operator]
        return self._set(laps=laps, spanning=not self._pipeline.collate and laps != 1)

    def shard(
        self,
        rank: int | ProcessGroup | DeviceMesh | None = None,
        world_size: int | None = None,
        tail: Tail | None = None,
        *,
        workers: bool | None = None,
    ) -> Dataset:
        """Override the automatic split among ranks and workers. `shard(0, 1)` turns the first off.

        What is not given stays as it was.

        Args:
            rank, world_size: those of the data-parallel group, if it is not the whole world. A process group or a
                dimension of a device mesh, such as `mesh["dp"]`, gives both, and lets the ranks compare what they read.
            tail: what to do where ranks cannot be evened out by smaller batches: `"repeat"` a few records (the
                default), repeat them and `"mask"` them with a false `row_mask`, `"drop"` a few, or let the ranks be
                `"uneven"`.
            workers: False reads the rank's whole share in each DataLoader worker, for a wrapper that deals data out
                itself. True always splits it among them.
        """
        if tail not in (*TAILS, None):
            raise ValueError(f"tail must be one of {TAILS}, not {tail!r}")
        changes: dict[str, Any] = {"tail": tail or self._pipeline.tail}
        if workers is not None:
            changes["workers"] = bool(workers)
        if world_size is None and (members := group_members(rank)):
            changes.update(rank=(members[0], len(members[1])), peers=members[1])
        elif rank is not None or world_size is not None:
            chosen = whole_number(rank, "rank"), whole_number(world_size, "world_size", 1)
            if chosen[0] >= chosen[1]:
                raise ValueError(f"rank must be below world_size, but they are {rank} and {world_size}")
            changes.update(rank=chosen, peers=())
        return self._with(**changes)

    def threads(self, count: int) -> Dataset:
        """Read and run maps in this many threads, or with 0 in the caller's own. With more than 1, maps must be
        thread-safe. Without this call, threads only read and decode.
        """
        return self._with(threads=whole_number(count, "count"))

    # Passes

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`, in place. A position loaded for that epoch is kept."""
        refuse_second_sharding(self._pipeline)
        choice = Choice(Position(whole_number(epoch, "epoch")))
        working.up_to_date(self._passes).choose(choice, self._pipeline.settings.first_run)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item handed out, as JSON values. Rank 0's serves every rank."""
        info, passes = get_worker_info(), working.up_to_date(self._passes)
        if passes.is_lent and not info:
            raise RuntimeError(
                "workers or a Loader made the last pass, so the dataset cannot know the position. Take the state "
                "from torchrec_io.Loader or from torchdata's StatefulDataLoader."
            )
        saved = saved_of(self._pipeline, passes)
        if info:
            saved = saved._replace(finished=False, worker=(info.id, info.num_workers))
        return state_of(self._pipeline, saved)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Make the next pass continue from a saved position, in place. An iterator that is under way then raises.

        `strict` is as for `Loader.load_state_dict`.
        """
        saved, info = saved_in(self._pipeline, state, strict), get_worker_info()
        if saved.worker != (info and (info.id, info.num_workers)):
            raise ValueError("a state goes back into as many workers as made it; torchrec_io.Loader takes any number")
        if saved.worker and saved.position.world not in (0, world := (self._pipeline.rank or own_rank())[1]):
            raise ValueError(
                f"the state is from {saved.position.world} ranks and there are now {world}; with "
                "workers, only torchrec_io.Loader can resume on another world size"
            )
        working.up_to_date(self._passes).load(own_position(self._pipeline, saved), self._pipeline.identity)
        if info:
            note_restored(self._pipeline, self._passes, saved.position)

    def __iter__(self) -> Iterator[Any]:
        pipeline = self._pipeline
        has_columns = pipeline.has_records and not pipeline.has_maps
        direct = stand_in(self, bool(pipeline.collate and not pipeline.maps), has_columns)
        info, rows = get_worker_info(), direct.rows if direct and direct.takes_rows else None
        start = Start(pipeline, self._passes, is_direct=bool(direct and info and info.dataset is self))
        return items_of(start.blocks(functools.partial(read_blocks, pipeline, rows=rows)), start.progress)

    @property
    def _rival(self) -> tuple[str, str]:
        """Tells the workers of another DataLoader whether they would be given this dataset's order."""
        return self._passes.token, self._pipeline.location

    def _with(self, **changes: Any) -> Dataset:
        derived = Dataset(replace(self._pipeline, **changes))
        derived._passes.choice = working.up_to_date(self._passes).choice
        return derived

    def _set(self, **settings: Any) -> Dataset:
        return self._with(settings=replace(self._pipeline.settings, **settings))

    def _stages(self) -> set[str]:
        pipeline, settings = self._pipeline, self._pipeline.settings
        applied = {
            "stream": pipeline.is_streamed,
            "mix": settings.mix,
            "shuffle": settings.shuffled,
            "repeat": settings.laps != 1,
            "shard": pipeline.rank and pipeline.rank[1] > 1,
            "pack": settings.packing,
            "batch": pipeline.collate,
        }
        return {stage for stage, done in applied.items() if done}

    def _refuse_after(self, method: str, stages: Sequence[str], advice: str | None = None) -> None:
        for stage in stages:
            if stage in self._stages():
                right = f"mix([ds.{method}(...), ...], ...)" if stage == "mix" else f"ds.{method}(...).{stage}(...)"
                if stage == "stream":
                    right = _WITHOUT_INDEX.get(method, f"ds.{method}(...).shuffle().repeat(), which uses an index")
                raise ValueError(f"{method}() cannot come after {stage}(). Write {advice or right}")
