"""What the cases of the training suite share."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ..tfrecord import ours, workloads
from ..tfrecord.suite import folder_of


def batches(name: str) -> Any:
    """The shuffled batches of a main workload."""
    return ours.dataset(name, str(folder_of(name))).shuffle().batch(workloads.MAIN[name].batch)


def seconds(run: Callable[[], Any], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return min(times)


def drain(items: Iterable[Any]) -> None:
    for _ in items:
        pass


def python_bound_step(device: str = "cpu") -> Callable[[Any], None]:
    """A training step of about 2 ms that is all Python and dispatch: 52 tiny layers and AdamW. It ignores its batch."""
    layers = [layer for _ in range(26) for layer in (torch.nn.Linear(8, 8), torch.nn.GELU())]
    model, inputs = torch.nn.Sequential(*layers).to(device), torch.ones(4, 8, device=device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()

    return step


def share_kept(
    step: Callable[[Any], None], ready: Iterator[Any], fed: Iterator[Any], rounds: int, wait: Callable[[], Any] = int
) -> tuple[float, float]:
    """The seconds of a step on ready batches, and the share of that speed that it keeps on fed ones.

    The two take turns, since a machine's speed drifts. A turn begins with untimed steps, which use up any head start.
    """

    def turn(source: Iterator[Any]) -> float:
        for count in (32, 128):
            began = time.perf_counter()
            drain(map(step, itertools.islice(source, count)))
            wait()
        return (time.perf_counter() - began) / count

    turn(ready), turn(fed)
    turns = [(turn(ready), turn(fed)) for _ in range(rounds)]
    return statistics.median(alone for alone, _ in turns), statistics.median(alone / fed for alone, fed in turns)


def table(title: str, header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print(f"\n{title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
