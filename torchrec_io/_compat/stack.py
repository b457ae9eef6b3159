"""What the call stack shows of whoever is iterating. Python, torch, Accelerate and Lightning tell us no other way."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The calls, innermost first, up to a worker's loop. What lies above is the parent's, as of the fork."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = None if is_worker_loop(frame) else frame.f_back


def is_worker_loop(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_worker_loop" and module_of(frame).startswith(("torch.", "torchdata."))


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def is_running(call: FrameType) -> bool:
    return any(frame is call for frame in stack())


def held_by_lightning() -> int:
    """If Lightning is saving a checkpoint, how many batches it has read ahead and not trained on."""
    for frame in stack():
        if module_of(frame).endswith(".trainer.connectors.checkpoint_connector"):
            fetcher = getattr(frame.f_locals["self"].trainer.fit_loop, "_data_fetcher", None)
            return len(getattr(fetcher, "batches", ()))
    return 0


def is_under_accelerate() -> bool:
    """Whether a loader or a dataset of Accelerate's is calling, whatever their names."""
    own = (frame.f_locals.get("self") for frame in stack() if module_of(frame).startswith("accelerate."))
    return any(isinstance(caller, DataLoader | IterableDataset) for caller in own)


def is_in_a_yielding_loop(frame: FrameType) -> bool:
    steps = list(dis.get_instructions(frame.f_code))
    yields = [step.offset for step in steps if step.opname == "YIELD_VALUE"]
    # From Python 3.12 on, exception handlers come last and jump back into the code, but without taking interrupts.
    loops = [(s.argval, s.offset) for s in steps if "BACKWARD" in s.opname and "NO_INTERRUPT" not in s.opname]
    loops += [(s.offset, s.argval) for s in steps if s.opname in ("SEND", "FOR_ITER")]
    return any(first <= frame.f_lasti <= last and any(first <= at <= last for at in yields) for first, last in loops)


def asks_for_workers(code: CodeType, names: Mapping[str, Any], how_many: bool = True) -> bool:
    """Whether the code, or a function that it calls by one of these names, asks about workers, or `how_many`."""
    called = [getattr(names.get(name), "__code__", code) for name in code.co_names]
    return any({"get_worker_info", *["num_workers"] * how_many} <= set(one.co_names) for one in (code, *called))


def takes_parts(code: CodeType) -> bool:
    """Whether the code slices, divides or calls what does, as it must to deal anything out."""
    if any(word in name for name in code.co_names for word in ("slice", "range", "split", "shard", "part")):
        return True
    return any("SLICE" in step.opname or step.argrepr in ("%", "/", "//") for step in dis.get_instructions(code))


def is_peek() -> bool:
    """Whether the caller is in the middle of `next(iter(...))`, which is known to want one item and no pass."""
    for frame in stack():
        code = frame.f_code
        if "iter" in code.co_names and "next" in code.co_names and frame.f_lasti // 2 in _peeking(code):
            return True
    return False


@functools.lru_cache(256)
def _peeking(code: CodeType) -> set[int]:
    """The instructions of the two calls of each `next(iter(...))`, which start in the source where their names do."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    starts = set()
    for pair in itertools.pairwise(steps):
        if [step.argval for step in pair if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")] == ["next", "iter"]:
            starts |= {
                (at.lineno, at.col_offset) for step in pair if (at := step.positions) and at.col_offset is not None
            }
    return {number for number, (line, _, column, _) in enumerate(code.co_positions()) if (line, column) in starts}
