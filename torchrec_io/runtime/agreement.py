"""Comparing what the ranks of a process group are about to read, through its key-value store.

Each rank posts the passes that it has begun, and reads those of its two neighbours. Nothing waits for another rank for
more than a moment. Two ranks are proved to differ when each is well into a pass that the other has not begun.
"""

from __future__ import annotations

import collections
import contextlib
import json
import math
import os
import socket
import threading
import time
import uuid
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from .._compat.processes import group_store
from ..plan.permute import key_of
from ..plan.position import LOOK
from ..plan.state import differences
from ..storage.sharing import own_folder
from .ranks import has_group

_REMEMBERED = 256
_GRACE, _PATIENCE = 2.0, 120.0
"""Seconds after the end of a pass, and after its start, before it is said that no other rank has joined."""

_DATA = {"num_records", "fingerprint", "shuffled_by_file", "access"}
_SEEDS = {"seed", "other_seeds"}
_PASS = {"epoch", "run"}


class _Board:
    """What this rank posts. A pass has a kind, for what it reads, and a number among the passes of its kind.

    Attributes:
        begun: the highest number begun of each recent kind.
        entered: the last passes that were more than a look.
        made: how many of those each kind has had, or None since one that no rank joined put the count in doubt.
        orders: the order of each recent pass.
        looked: the items of short passes over each dataset, which add up to more than a look.
        refused: other ranks' posts that an error has named, which do not count against later passes.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.begun: dict[str, float] = {}
        self.entered: collections.deque[dict[str, Any]] = collections.deque(maxlen=4)
        self.made: dict[str, int | None] = {}
        self.orders: list[dict[str, Any]] = []
        self.looked: collections.Counter[int] = collections.Counter()
        self.refused: set[str] = set()
        self.folder: tuple[Any, str | None] = None, None
        self.is_inherited = False

    def begin(self, kind: str, number: float) -> None:
        self.begun[kind] = max(self.begun.pop(kind, 0), number)
        for old in list(self.begun)[:-_REMEMBERED]:
            del self.begun[old]
            self.made.pop(old, None)


def _has_begun(begun: Mapping[str, float], post: Mapping[str, Any]) -> bool:
    return begun.get(post["kind"], -1) >= post["number"]


_board = _Board()


def _after_fork() -> None:
    global _board
    _board = _Board()
    _board.is_inherited = has_group()  # The store's connection is the parent's.


os.register_at_fork(after_in_child=_after_fork)


def can_compare() -> bool:
    return has_group() and not _board.is_inherited and group_store() is not None


def machine_folder() -> str | None:
    """A folder that all the ranks on this machine agree on: that of the first to ask."""
    if can_compare() and _board.folder[0] != id(dist.group.WORLD):
        with contextlib.suppress(RuntimeError):
            found = group_store().compare_set(_key(socket.gethostname()), "", str(own_folder()))
            _board.folder = id(dist.group.WORLD), found.decode()
    return _board.folder[1] if can_compare() else None


def _key(rank: int | str) -> str:
    return f"torchrec_io/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{rank}"


class Agreement:
    """One pass's check. `about` is what must be the same on all `peers`, which are global ranks; by default all.

    `order` may differ, and is posted for the rank that saves the position.
    """

    def __init__(self, about: Mapping[str, Any], peers: Sequence[int], order: Sequence[int] = ()) -> None:
        peers = self._peers = list(peers or range(dist.get_world_size()))
        self._rank, self._world = dist.get_rank(), len(peers)
        at = peers.index(self._rank)
        self._unheard = {peers[at - 1], peers[(at + 1) % len(peers)]}
        self._store = group_store()
        kind = self._kind = f"{key_of(json.dumps([about, peers], sort_keys=True)):x}"
        number = _board.made.get(kind) or 0
        self._post: dict[str, Any] = {
            "id": uuid.uuid4().hex,
            "kind": kind,
            "number": number,
            "about": about,
            "peers": key_of(peers),
        }
        self._began, self._due = time.monotonic(), 0.0
        self._is_entered = self._is_over = self._has_warned = False
        self._order: dict[str, Any] = {"kind": kind, "order": order, "open": True, "entered": False}
        self._orders: dict[int, Sequence[int]] = {self._rank: order}
        self._habit = key_of({name: value for name, value in about.items() if name not in _PASS})
        _board.orders = [*(one for one in _board.orders if one["open"] or one in _board.orders[-4:]), self._order][-32:]
        _board.begin(kind, number)
        self._publish()

    @property
    def is_settled(self) -> bool:
        return self._is_entered and not self._unheard

    def advance(self, items: int) -> None:
        """Call as the pass goes on. Raises on a proved difference."""
        if items + _board.looked[self._habit] > LOOK and not self.is_settled and (now := time.monotonic()) >= self._due:
            self._compare()
            self._due = now + min((now - self._began) / 4, 1.0)
            if now - self._began > _PATIENCE:
                self._warn()

    def finish(self) -> None:
        """Call when the pass is as good as finished. Raises on a proved difference."""
        if not self._is_over:
            self._is_over, deadline = True, time.monotonic() + _GRACE
            self._compare()
            while self._unheard and time.monotonic() < deadline:
                time.sleep(0.02)
                self._compare()
            if self._unheard:
                self._compare(is_last=True)
                self._post["is_lone"] = True
            made = _board.made.get(self._kind, 0)
            _board.made[self._kind] = None if self._unheard or made is None else made + 1
            if self._unheard:
                _board.begin(self._kind, math.inf)
                self._publish()
            self._warn()

    def orders(self) -> list[Sequence[int] | None]:
        """The order in which each rank is making this pass, or None where it has not begun it."""
        found = dict(self._orders)
        for rank in set(self._peers) - set(found) if can_compare() else ():
            posts = [post for post in self._read(rank)["orders"] if post["kind"] == self._kind and post["order"]]
            # Looks come and go while the real pass stays open.
            post = max(posts[::-1], key=lambda p: (p["open"] and p["entered"], p["open"] or p["entered"]), default=None)
            if post:
                found[rank] = post["order"]
                self._orders.update({rank: post["order"]} if post["open"] and post["entered"] else {})
        return [found.get(rank) for rank in self._peers]

    def post_marks(self, marks: str) -> None:
        """Let the rank that saves the position have this one's `Position.marks`. It may be a few steps behind."""
        if marks and marks not in (posted := self._order.setdefault("marks", [])):
            self._order["marks"] = [*posted[-2:], marks]
            self._publish()

    def with_marks(self, marks: str) -> str:
        """These marks and those that the ranks have posted."""
        posts = [post for rank in self._peers if can_compare() for post in self._read(rank)["orders"]]
        own = [text for post in posts if post["kind"] == self._kind and post["open"] for text in post.get("marks", ())]
        found = sorted({tuple(mark) for text in (marks or "[]", *own) for mark in json.loads(text)})
        return json.dumps(found, separators=(",", ":")) if found else ""

    def leave(self, items: int) -> None:
        """Call when the pass is dropped, where nothing can be raised."""
        self._order["open"] = False
        _board.looked[self._habit] = 0 if self._is_entered else _board.looked[self._habit] + items * (items > 1)
        if can_compare():
            self._publish()
        if self._is_entered and can_compare():
            try:
                self.finish()
            except RuntimeError as error:
                warnings.warn(str(error), stacklevel=2)

    def _compare(self, is_last: bool = False) -> None:
        """A pass that another rank made alone is judged last, as that rank may yet come to this one."""
        if not self._is_entered:
            self._is_entered = self._order["entered"] = True
            _board.entered.append(self._post)
            self._publish()
        for rank in sorted(self._unheard):
            theirs = self._read(rank)
            if _has_begun(theirs["begun"], self._post):
                self._unheard.discard(rank)
                continue
            for post in theirs["entered"]:
                is_open = post.get("against", self._post["id"]) == self._post["id"] and post["id"] not in _board.refused
                if post.get("is_lone"):
                    is_open &= is_last and post is theirs["entered"][-1] and _is_same_chain(self._post, post)
                if is_open and post["peers"] == self._post["peers"] and not _has_begun(_board.begun, post):
                    self._judge(rank, post)

    def _judge(self, rank: int, post: dict[str, Any]) -> None:
        """Raise if another rank's pass was meant to be this one: if it has the same data or the same settings."""
        changed = differences(self._post["about"], post["about"])
        if not changed or (changed.keys() & _DATA and changed.keys() - _DATA - _SEEDS - _PASS):
            return
        self._post["against"], self._is_over = post["id"], True
        _board.refused.add(post["id"])
        _board.begun[self._kind] = self._post["number"] - 1  # A later pass of this kind is to be judged anew.
        self._publish()
        told = "; ".join(f"{name} is {ours!r} here and {other!r} there" for name, (ours, other) in changed.items())
        raise RuntimeError(
            f"rank {self._rank} and rank {rank} disagree about what to read, so records would be lost or repeated: "
            f"{told}. {_advice(set(changed))}"
        )

    def _warn(self) -> None:
        if self._unheard and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"rank {self._rank} is reading 1/{self._world} of a dataset, and rank {min(self._unheard)} has not "
                "joined that pass. Unless it is only slow, the rest is not being read. To read everything on one rank, "
                "use .shard(0, 1). After a whole pass on only some ranks, call set_epoch() on all.",
                stacklevel=2,
            )

    def _publish(self) -> None:
        with _board.lock, contextlib.suppress(RuntimeError):  # The rank that holds the store may have finished.
            self._store.set(
                _key(self._rank),
                json.dumps({"begun": {**_board.begun}, "entered": [*_board.entered], "orders": _board.orders}),
            )

    def _read(self, rank: int) -> dict[str, Any]:
        try:
            if self._store.check([_key(rank)]):
                return json.loads(self._store.get(_key(rank)))
        except RuntimeError:
            self._unheard.clear()
        return {"begun": {}, "entered": [], "orders": []}


def _is_same_chain(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return differences(one["about"], other["about"]).keys() <= _DATA | _SEEDS | _PASS


def _advice(changed: set[str]) -> str:
    if changed & _DATA:
        return (
            "Give every rank the same files in the same order: the dataset splits itself. If each rank is meant to "
            "read data of its own, add .shard(0, 1)."
        )
    if changed & _SEEDS:
        return "Give every rank the same seed, or none: each gets its own share of one order."
    if changed <= _PASS:
        return "Call set_epoch() with the same number on every rank, and load the same state on all."
    return "Build the same dataset on every rank."
