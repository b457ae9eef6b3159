"""Drawings of a batch with its padding, and of who gets which record. They need matplotlib."""

from __future__ import annotations

import functools
import io
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .._support.arguments import whole_number
from ..errors import printable, unknown_feature

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ..dataset.base import Dataset

_COLOURS = ("#8ec1e6", "#f5b870", "#8fd3b6", "#e0a9cb", "#e8df7a", "#b9aee8")
_SEQUENCE_COLOURS = ("#2b7bba", "#8ec1e6")
_PADDING_COLOUR = "#e2e2e2"
_MOST_CELLS = 40
_MOST_RANKS = 64


def draw_batch(batch: Mapping[str, Any], feature: str | None = None, side: str = "right") -> Figure:
    """Each row of a padded or packed batch as a bar, with its padding in grey.

    Args:
        feature: by default, the one that is packed, or else the first that is padded.
        side: where the padding is, as given to `batch`.

    Example:
        >>> rio.explore.draw_batch(next(iter(ds.batch(4)))).savefig("batch.png")
    """
    padded = [name for name in batch if f"{name}_length" in batch and getattr(batch[name], "ndim", 0) > 1]
    padded = [name for name in padded if f"{name}_offsets" not in batch]
    padded.sort(key=lambda name: f"{name}_segment_ids" not in batch)
    if feature is not None and feature not in batch:
        raise unknown_feature(feature, batch)
    if not padded or feature not in (None, *padded):
        raise ValueError(f"draw_batch needs a padded feature with its lengths, and this batch has {padded or 'none'}")
    name = feature or padded[0]
    rows, width = batch[name].shape[:2]
    if f"{name}_segment_ids" in batch:
        sequences = [np.bincount(row)[1:] for row in batch[f"{name}_segment_ids"].tolist()]
    else:  # If the data has its own `x_length`, ours is the one with underscores.
        key = max((key for key in batch if str(key).rstrip("_") == f"{name}_length"), key=len)
        sequences = [np.array([length]) for length in batch[key].tolist()]

    figure = _figure(8, 1.3 + min(rows * 0.09, 4))
    axes = figure.subplots()
    for row, lengths in enumerate(sequences):
        starts = lengths.cumsum() - lengths + (width - lengths.sum() if side == "left" else 0)
        bars = [(0, width), *zip(starts.tolist(), lengths.tolist())]
        colours = [_PADDING_COLOUR, *itertools.islice(itertools.cycle(_SEQUENCE_COLOURS), len(lengths))]
        axes.broken_barh(bars, (row - 0.42, 0.84), facecolors=colours)
    share = 1 - sum(int(lengths.sum()) for lengths in sequences) / (rows * width) if rows * width else 0
    title = f"{printable(name)}: {rows} rows of {width}, {share:.1%} padding (grey)"
    axes.set_title(title, loc="left", parse_math=False)
    axes.set(xlim=(0, max(width, 1)), ylim=(rows - 0.5, -0.5), xlabel="position", ylabel="row")
    axes.locator_params(integer=True)
    axes.spines[:].set_visible(False)
    return figure


def draw_plan(dataset: Dataset, world_size: int = 1, num_workers: int = 0, epoch: int = 0) -> Figure:
    """The records that each rank gets at each step after `set_epoch(epoch)`, coloured by the worker that reads them.

    It shows the first steps, up to 40 records a rank. A record that has come up before is red.

    Example:
        >>> rio.explore.draw_plan(ds.shuffle().batch(2), world_size=2).savefig("plan.png")
    """
    if whole_number(world_size, "world_size", 1) > _MOST_RANKS:
        raise ValueError(f"draw_plan shows at most {_MOST_RANKS} ranks, not {world_size}")
    ranks, is_whole = planned_steps(dataset, world_size, whole_number(epoch, "epoch"))
    workers = whole_number(num_workers, "num_workers")
    widths = [max(map(len, step)) for step in itertools.zip_longest(*ranks, fillvalue=[])]
    lefts = np.cumsum([0, *widths]) + 0.5 * np.arange(len(widths) + 1)
    records = [record for steps in ranks for step in steps for record in step]
    cell = 0.14 + 0.075 * len(str(max(records, default=10)))

    figure = _figure(max(1 + cell * lefts[-1], 6), 1.2 + 0.38 * world_size)
    axes, seen = figure.subplots(), set()
    for number, step in enumerate(itertools.zip_longest(*ranks, fillvalue=[])):
        colour = _COLOURS[number % max(workers, 1) % len(_COLOURS)]
        for rank, ids in enumerate(step):
            cells = [(lefts[number] + i, 1) for i in range(len(ids))]
            axes.broken_barh(cells, (rank - 0.4, 0.8), facecolors=colour, edgecolors="white")
            for (left, _), record in zip(cells, ids):
                style: Any = {"color": "#b00020", "weight": "bold"} if record in seen else {"color": "black"}
                axes.text(left + 0.5, rank, str(record), ha="center", va="center", size=9, **style)
                seen.add(record)
    for worker, colour in enumerate(_COLOURS[:workers]):
        axes.fill([], [], colour, label=f"worker {worker}")
    if workers:
        figure.legend(loc="outside lower right", ncols=workers, frameon=False)
    axes.set_title(f"Epoch {epoch}: the records of {'each step' if is_whole else 'the first steps'}", loc="left")
    axes.set_xticks(lefts[:-1] + np.divide(widths, 2), list(map(str, range(len(widths)))))
    axes.set_yticks(range(world_size), [f"rank {rank}" for rank in range(world_size)])
    axes.set(xlim=(0, max(lefts[-1] - 0.5, 1)), ylim=(world_size - 0.5, -0.5), xlabel="step")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def planned_steps(dataset: Dataset, world_size: int, epoch: int) -> tuple[list[list[list[int]]], bool]:
    """For each rank, the records of as many steps as fit in a drawing; and whether that is all of them."""
    from ..plan.plan import Turns  # Not at the top, so that importing this package does not load numba.
    from ..plan.position import Position
    from ..plan.steps import Share

    pipeline, ranks = dataset._pipeline, []
    start = Position(epoch, run=pipeline.settings.first_run)
    for rank in range(world_size):
        works = pipeline.plan.walk(start, Share(rank, world_size, pipeline.tail), Turns())
        steps = (work.part(i, i + 1).ids.tolist() for work in works for i in range(len(work.steps)))
        ranks.append(list(itertools.islice(steps, _MOST_CELLS + 1)))
    widths = [max(map(len, step)) for step in itertools.zip_longest(*ranks, fillvalue=[])]
    fitting = int(np.cumsum(widths).searchsorted(_MOST_CELLS, "right"))
    return [[ids[:_MOST_CELLS] for ids in steps[: max(fitting, 1)]] for steps in ranks], fitting == len(widths)


def _figure(width: float, height: float) -> Figure:
    figure = _drawing_class()(figsize=(width, height), dpi=90)
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.1)
    return figure


@functools.cache
def _drawing_class() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("drawings need matplotlib: pip install matplotlib") from None

    class Drawing(Figure):
        """A figure that shows itself in a notebook without pyplot, which would keep it alive and show it twice."""

        def _repr_png_(self) -> bytes:
            self.savefig(out := io.BytesIO(), format="png")
            return out.getvalue()

    return Drawing
