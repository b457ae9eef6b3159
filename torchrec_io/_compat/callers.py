"""What the call stack shows of whoever is iterating. Torch, Accelerate and Lightning tell us no other way."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from torch.utils.data import IterableDataset

FETCHER = "torch.utils.data._utils.fetch"
_OURS = __name__.partition(".")[0] + "."
_WORKER_LOOPS = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker")
_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
_MAPS = (f"{_OURS}sources.transforms", f"{_OURS}sources.subsets")


def _stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The calls, innermost first, up to a worker's loop. What lies above is the parent's, as of the fork."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = None if _is_worker_loop(frame) else frame.f_back


def _is_worker_loop(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_worker_loop" and _module(frame) in _WORKER_LOOPS


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _frames(*modules: str) -> Iterator[FrameType]:
    return (frame for frame in _stack() if _module(frame) in modules)


def loader_batch_size() -> int:
    """The size of the batch that a DataLoader is collecting, or 1.

    Workers that take turns in runs of this size make the same batches as one process, and as many as `len` says.
    """
    for frame in _frames(FETCHER):
        index = frame.f_locals.get("possibly_batched_index")
        return len(index) if isinstance(index, list) else 1
    return 1


def launching_iterator() -> Any:
    """The DataLoader iterator that is starting its workers, or None."""
    for frame in _frames(*_LOADERS):
        found = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        return found if hasattr(found, "_workers") else None
    return None


def worker_fetch() -> FrameType | None:
    """The call in which a worker's loop is making its fetcher or fetching from it, if this thread is in one."""
    found = None
    for frame in _stack():
        if _is_worker_loop(frame):
            return found
        if _module(frame) == FETCHER:
            found = frame
        elif _module(frame) in _LOADERS and frame.f_code.co_name != "create_fetcher":  # That was a nested loader's.
            found = None
    return None


def worker_fetcher() -> Any:
    """The fetcher of a worker's pass under way. Each pass has another. It is None during `worker_init_fn`."""
    if frame := worker_fetch():
        return frame.f_locals["self"]
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    return next((frame.f_locals.get("fetcher") for frame in _stack(main) if _is_worker_loop(frame)), None)


def single_call() -> FrameType | None:
    """The call of a map, a filter, a map-style dataset or a `worker_init_fn` that the caller is in, if any."""
    inner, is_fetching = None, False
    for frame in _stack():
        module = _module(frame)
        if module in _MAPS or (module == FETCHER and not isinstance(frame.f_locals["self"].dataset, IterableDataset)):
            return frame
        if _is_worker_loop(frame):
            return None if is_fetching or frame.f_locals.get("fetcher") else inner
        inner, is_fetching = frame, is_fetching or module == FETCHER
    return None


def is_running(call: FrameType) -> bool:
    return any(frame is call for frame in _stack())


def _wrappers() -> list[FrameType]:
    """The calls between a worker's fetcher and us, innermost first."""
    fetch = worker_fetch()
    between = itertools.takewhile(lambda frame: frame is not fetch, _stack())
    return [frame for frame in between if fetch and not _module(frame).startswith((_OURS, "torch.utils.data."))]


def dealing_wrapper() -> str | None:
    """The name of a wrapper that asks how many workers there are, as one does that deals data out to them."""
    codes = (frame.f_code for frame in _wrappers())
    return next((code.co_qualname for code in codes if {"get_worker_info", "num_workers"} <= set(code.co_names)), None)


def collecting_wrapper() -> str | None:
    """The name of a wrapper that is collecting our items, and not passing them on as they come."""
    frames, fetch = _wrappers(), worker_fetch()
    if not frames or not fetch:
        return None
    generators = [frame for frame in frames if frame.f_code.co_flags & inspect.CO_GENERATOR]
    if fetch.f_code.co_name != "fetch" or not (frames[-1] in generators or frames[-1].f_code.co_name == "__next__"):
        return frames[-1].f_code.co_qualname
    return next((frame.f_code.co_qualname for frame in generators if not _is_in_a_yielding_loop(frame)), None)


def _is_in_a_yielding_loop(frame: FrameType) -> bool:
    steps = list(dis.get_instructions(frame.f_code))
    yields = [step.offset for step in steps if step.opname == "YIELD_VALUE"]
    # From Python 3.12 on, exception handlers come last and jump back into the code, but without taking interrupts.
    loops = [(s.argval, s.offset) for s in steps if "BACKWARD" in s.opname and "NO_INTERRUPT" not in s.opname]
    loops += [(s.offset, s.argval) for s in steps if s.opname in ("SEND", "FOR_ITER")]
    return any(first <= frame.f_lasti <= last and any(first <= at <= last for at in yields) for first, last in loops)


def is_peek() -> bool:
    """Whether the caller is in the middle of `next(iter(...))`, which is known to want one item and no pass."""
    for frame in _stack():
        code = frame.f_code
        if "iter" in code.co_names and "next" in code.co_names and frame.f_lasti // 2 in _peeking(code):
            return True
    return False


@functools.lru_cache(256)
def _peeking(code: CodeType) -> set[int]:
    """The instructions of the two calls of each `next(iter(...))`, which start in the source where their names do."""
    steps = [step for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    names = [(step.argval, step.positions.lineno, step.positions.col_offset) for step in steps if step.positions]
    starts = set()
    for (outer, line, column), inner in itertools.pairwise(names):
        if outer == "next" and column is not None and inner == ("iter", line, column + len("next(")):
            starts |= {(line, column), inner[1:]}
    return {number for number, (line, _, column, _) in enumerate(code.co_positions()) if (line, column) in starts}


def is_lightning_saving() -> bool:
    names = ("lightning.pytorch", "pytorch_lightning")
    return any(_frames(*(f"{name}.trainer.connectors.checkpoint_connector" for name in names)))


def refuse_second_sharding(find_world: Callable[[], int]) -> None:
    """Accelerate keeps one rank's part of whatever it is given, and each of our ranks has only its part already."""
    for frame in _frames("accelerate.data_loader"):
        kinds = {kind.__name__ for kind in type(frame.f_locals.get("self")).__mro__}
        if kinds & {"DataLoaderDispatcher", "IterableDatasetShard"} and (world := find_world()) > 1:
            raise RuntimeError(
                f"Accelerate is sharding a dataset that shards itself, so training would see 1/{world} of the data. "
                "Use torchrec_io.Loader(dataset) in place of the DataLoader. For the Hugging Face Trainer, pass "
                "dataset.indexed() and data_collator=torchrec_io.pad_collate."
            )
