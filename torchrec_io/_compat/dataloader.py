"""What we read and change in torch's and torchdata's loaders. In one that is not recognised, these find nothing."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from .stack import asks_for_workers, is_in_a_yielding_loop, is_worker_loop, module_of, stack, takes_parts

T = TypeVar("T")

_FETCHER = "torch.utils.data._utils.fetch"
_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
_OURS = __name__.partition(".")[0] + "."


def _frames(*modules: str) -> Iterator[FrameType]:
    return (frame for frame in stack() if module_of(frame) in modules)


class _EmptyOnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **({"device": "cpu"} if func is torch.empty else {}) | (kwargs or {}))


def seed_on_cpu() -> contextlib.AbstractContextManager[object]:
    """For starting a DataLoader whose generator is on the CPU. It draws its seed into a tensor on the default device.

    Older versions of torch cannot nest `torch.device("cpu")` in `set_default_device`.
    """
    return contextlib.nullcontext() if torch.empty(0).is_cpu else _EmptyOnCpu()


class _Probe(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        yield loader_batch_size()


@functools.cache
def shows_batch_size() -> bool:
    """Whether `loader_batch_size` works on this torch."""
    with seed_on_cpu():
        return list(DataLoader(_Probe(), 3, collate_fn=list, generator=torch.Generator())) == [[3]]


def has_stock_collation() -> bool:
    """Whether nobody has changed what `default_collate` does with a type, which its docs allow."""
    handlers = getattr(sys.modules[default_collate.__module__], "default_collate_fn_map", {None: None})
    return all(getattr(handler, "__module__", None) == default_collate.__module__ for handler in handlers.values())


def calling_fetcher(dataset: object, depth: int) -> Fetcher | None:
    """The fetcher of `dataset`, if the call that lies `depth` above the caller is its."""
    frame = next(itertools.islice(stack(sys._getframe(1)), depth, None), None)
    fetcher: Any = frame.f_locals.get("self") if frame and module_of(frame) == _FETCHER else None
    is_known = hasattr(fetcher, "collate_fn") and hasattr(fetcher, "auto_collation")
    return fetcher if is_known and getattr(fetcher, "dataset", None) is dataset else None


class Fetcher(Protocol):
    """Makes a DataLoader's items in one pass. `auto_collation` if it batches."""

    collate_fn: Callable[[Any], Any]
    auto_collation: bool


def kept_on(holder: object, name: str, make: Callable[[], T]) -> T:
    """A value of ours that lives as long as a fetcher or an iterator."""
    key = f"_torchrec_io_{name}"
    return vars(holder)[key] if key in vars(holder) else vars(holder).setdefault(key, make())


def end_workers(iterator: Any) -> None:
    """Now, and not when the iterator is collected."""
    getattr(iterator, "_shutdown_workers", lambda: None)()


def end_workers_with(owner: object, iterator: Any) -> None:
    """In a collected cycle torch's queues are closed before its workers are told to end, so it waits for each."""

    def end(workers: list[Any], pid: int) -> None:
        for worker in workers if pid == os.getpid() and alive() is None else ():
            worker.terminate()

    alive = weakref.ref(iterator)
    weakref.finalize(owner, end, getattr(iterator, "_workers", []), os.getpid()).atexit = False


def loader_batch_size() -> int:
    """The size of the batch that a DataLoader is collecting, or 1.

    Workers that take turns in runs of this size make the same batches as one process, and as many as `len` says.
    """
    for frame in _frames(_FETCHER):
        index = frame.f_locals.get("possibly_batched_index")
        return len(index) if isinstance(index, list) else 1
    return 1


def worker_fetch() -> FrameType | None:
    """The call in which a worker's loop is making its fetcher or fetching from it, if this thread is in one."""
    found = None
    for frame in stack():
        if is_worker_loop(frame):
            return found
        if module_of(frame) == _FETCHER:
            found = frame
        elif module_of(frame) in _LOADERS and frame.f_code.co_name != "create_fetcher":  # That was a nested loader's.
            found = None
    return None


def worker_fetcher() -> Fetcher | None:
    """The fetcher of a worker's pass under way. Each pass has another. It is None during `worker_init_fn`."""
    if frame := worker_fetch():
        return frame.f_locals.get("self")
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    return next((frame.f_locals.get("fetcher") for frame in stack(main) if is_worker_loop(frame)), None)


def single_call(mapping: CodeType) -> FrameType | None:
    """The call of a map, a filter, a map-style dataset or a `worker_init_fn` that the caller is in, if any.

    `mapping` is the code through which we call users' maps and filters.
    """
    inner, is_fetching = None, False
    for frame in stack():
        module = module_of(frame)
        if frame.f_code is mapping or (module == _FETCHER and not _is_iterating(frame)):
            return frame
        if is_worker_loop(frame):
            return None if is_fetching or frame.f_locals.get("fetcher") else inner
        inner, is_fetching = frame, is_fetching or module == _FETCHER
    return None


def _is_iterating(fetch: FrameType) -> bool:
    return isinstance(getattr(fetch.f_locals.get("self"), "dataset", _Probe()), IterableDataset)


def _wrappers() -> list[FrameType]:
    """The calls between a worker's fetcher and us, innermost first."""
    fetch = worker_fetch()
    between = itertools.takewhile(lambda frame: frame is not fetch, stack())
    return [frame for frame in between if fetch and not module_of(frame).startswith((_OURS, "torch.utils.data."))]


def dealing_wrapper(is_checked: bool) -> str | None:
    """The name of a wrapper that asks how many workers there are, and takes parts of something.

    Unless what the workers read `is_checked` by the parent, any question about workers is enough.
    """
    frames, info = _wrappers(), get_worker_info()
    found = [(frame.f_locals.get("self"), frame.f_code, frame.f_globals) for frame in frames]
    # An `__iter__` that returns an iterator is no longer on the stack.
    for wrapper in [*(wrapper for wrapper, _, _ in found), info and info.dataset]:
        if inspect.isfunction(method := getattr(type(wrapper), "__iter__", None)):
            found.append((wrapper, method.__code__, method.__globals__))
    for wrapper, code, names in found:
        scope = collections.ChainMap(*map(dict, map(vars, type(wrapper).__mro__)), names)
        if asks_for_workers(code, scope, is_checked) and (takes_parts(code) or not is_checked):
            return code.co_qualname
    return None


def call_site() -> tuple[CodeType, int]:
    """Where the nearest code that is not ours stands."""
    frame = next(frame for frame in stack() if not module_of(frame).startswith(_OURS))
    return frame.f_code, frame.f_lasti


def collecting_wrapper(has_many: bool) -> tuple[str, bool] | None:
    """The name of a wrapper that is collecting our items, not passing them on, and whether it has other data too.

    `has_many` if it has taken more items in this fetch than it has to give.
    """
    frames, fetch = _wrappers(), worker_fetch()
    if not frames or not fetch:
        return None
    generators = [frame for frame in frames if frame.f_code.co_flags & inspect.CO_GENERATOR]
    is_giving = frames[-1] in generators or (
        frames[-1].f_code.co_name == "__next__" and bool(generators or not has_many)
    )
    if fetch.f_code.co_name == "fetch" and is_giving and all(map(is_in_a_yielding_loop, generators)):
        return None
    held = getattr(frames[-1].f_locals.get("self"), "__dict__", {}).values()
    has_more = any(isinstance(one, IterableDataset) and not type(one).__module__.startswith(_OURS) for one in held)
    return frames[-1].f_code.co_qualname, has_more or any(asks_for_workers(f.f_code, f.f_globals) for f in frames)


class Watcher(Protocol):
    def take(self, get: Callable[[], Any]) -> Any:
        """Stands in for the iterator's `__next__`, which is `get`."""

    def restart(self) -> None:
        """Persistent workers are about to begin another pass."""

    def close(self) -> None: ...


W = TypeVar("W", bound=Watcher)


def watch_launching(make: Callable[[Any, int], W | None]) -> W | None:
    """The watcher of the DataLoader iterator that is starting a worker just now, if any.

    `make` is given its dataset and its number of workers, once, and may decline.
    """
    frame = next(_frames(*_LOADERS), None)
    iterator: Any = frame.f_locals.get("self") if frame and frame.f_code.co_name == "__init__" else None
    if not all(hasattr(iterator, name) for name in ("_workers", "_dataset", "_num_workers", "_reset")):
        return None

    def attach() -> W | None:
        if watcher := make(iterator._dataset, iterator._num_workers):
            iterator.__class__ = _watched(iterator.__class__)
            weakref.finalize(iterator, watcher.close).atexit = False
        return watcher

    return kept_on(iterator, "watcher", attach)


@functools.cache
def _watched(kind: Any) -> type:
    def __next__(self: Any) -> Any:
        return self._torchrec_io_watcher.take(functools.partial(kind.__next__, self))

    def _reset(self: Any, loader: Any, first_iter: bool = False, **options: Any) -> None:
        if not first_iter:
            self._torchrec_io_watcher.restart()
        kind._reset(self, loader, first_iter, **options)

    return type(kind.__name__, (kind,), {"__next__": __next__, "_reset": _reset, "__module__": kind.__module__})
