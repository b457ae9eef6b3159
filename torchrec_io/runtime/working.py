"""Passes under a DataLoader's workers, as a worker sees them. `watching` is the other half."""

from __future__ import annotations

import contextlib
import gc
import glob
import itertools
import json
import multiprocessing
import os
import threading
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from .._compat.dataloader import kept_on, worker_fetcher
from .._compat.processes import send_along
from ..plan.permute import key_of
from ..plan.position import Position
from ..storage import scratch, sharing
from . import watching
from .agreement import machine_folder
from .passes import Choice, Passes, clock, families, family_of
from .watching import Launch, watch_launch

launch: Launch | None = None
"""In a worker, what its parent told it. A parent that has made no dataset tells it nothing."""

_forking = threading.local()
_visits = itertools.count()
_last_active = 0


def _before_fork() -> None:
    _forking.launch = None
    _forking.launch = watch_launch()


def _hear(told: Launch | None) -> None:
    global launch
    launch = told


def _after_fork() -> None:
    _hear(_forking.launch)
    if launch:  # A full collection, if one is due, would copy the parent's whole heap in each epoch's workers.
        gc.freeze()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
send_along(watch_launch, _hear)


def _main_pid() -> int:
    parent = multiprocessing.parent_process()
    return parent.pid if parent and parent.pid and get_worker_info() else os.getpid()


def _job_folder() -> Path:
    found = launch.shared if launch and get_worker_info() else machine_folder()
    return Path(found) if found else sharing.own_folder()


scratch.main_pid, sharing.job_folder = _main_pid, _job_folder


class Visit:
    """A worker's part in one pass of its DataLoader. It starts from the parent's positions, whatever it did before."""

    def __init__(self) -> None:
        info = get_worker_info()
        assert info
        self.worker, self.workers, self._seed = info.id, info.num_workers, info.seed - info.id
        brief = _read_brief()
        self._is_watched = bool(brief)
        self.number = brief.get("number", next(_visits))
        self.is_peek, self.compares = brief.get("is_peek", False), brief.get("compares", False)
        self._rivals, self._known = brief.get("rivals", []), brief.get("owners", {})
        self._seen = set[str]()
        self.sites: dict[str, Any] = {}
        """Where in a wrapper each dataset is read."""
        self.tables: dict[str, str] = {}
        """The error for each that it has read to its end at once, should that turn out to be a side table."""
        self._earlier = _last_active
        families.clear()
        for name, snapshot in brief.get("families", {}).items():
            family_of(name).restore(snapshot)

    def refresh(self, passes: Passes) -> None:
        """Give an owner the position that it has in the parent, unless this worker has just chosen another."""
        global _last_active
        _last_active = next(clock)
        if passes.token in self._seen:
            return
        self._seen.add(passes.token)
        passes.current, passes.passes = None, {}
        if passes.is_chosen_here:
            return
        if passes.token in self._known:
            snapshot, choice = self._known[passes.token]
            passes.choice = choice and Choice(Position(*choice[0]), choice[1], choice[2], pid=0)
            passes.restore(snapshot)
        elif self._is_kept(passes):
            passes.restore([None, None, 0])

    def shift(self, passes: Passes, start: Position, location: str, is_unseeded: bool) -> Position:
        """Another order than `start`'s, where the parent's positions alone would replay one."""
        if start.world or passes.is_chosen_here:
            return start
        if not self._is_watched and (is_unseeded or passes.pid != os.getpid()):
            return replace(start, twin=key_of(self._seed, self.number) >> 14)
        # DataLoaders that start together, as under `zip`, are given the same positions.
        turns = sum(token == passes.token or (is_unseeded and files == location) for token, files in self._rivals)
        turns += self.number * (self._is_kept(passes) and not is_unseeded)
        return start.next_turn(turns) if turns else start

    def note(self, name: str, start: Position, **facts: Any) -> None:
        note = {"worker": self.worker, "name": name, "start": astuple(start), **facts}
        if launch:  # One write is one whole line. If the parent has gone on, the folder may be missing.
            with contextlib.suppress(OSError), open(f"{launch.folder}/{self.number}.notes", "ab", buffering=0) as file:
                file.write(json.dumps(note).encode() + b"\n")

    def check_tables(self, has_other_data: bool = False) -> None:
        """A wrapper that collects its only data will pass it on. One that has other data too will look it up."""
        for name, error in self.tables.items():
            if has_other_data or any(site != self.sites[name] for site in self.sites.values()):
                raise RuntimeError(error)

    def is_known(self, passes: Passes) -> bool:
        return passes.token in self._known

    def _is_kept(self, passes: Passes) -> bool:
        """Whether it is left from an earlier visit, and the parent has no position for it."""
        return passes.time < self._earlier and not self.is_known(passes)


def _read_brief() -> dict[str, Any]:
    for path in glob.glob(f"{glob.escape(launch.folder)}/*.brief") if launch else ():
        with contextlib.suppress(FileNotFoundError), open(path) as file:
            return json.load(file)
    return {}


def visit() -> Visit | None:
    """The visit under way, in a worker of a DataLoader over an iterable."""
    info = get_worker_info()
    if not info or not isinstance(info.dataset, IterableDataset) or (fetcher := worker_fetcher()) is None:
        return None
    return kept_on(fetcher, "visit", Visit)


def up_to_date(passes: Passes) -> Passes:
    """An owner, once it has heard from the workers or, in a worker, from the parent."""
    if found := visit():
        found.refresh(passes)
    else:
        watching.catch_up()
    return passes
