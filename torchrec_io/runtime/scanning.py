"""Lets ranks and their workers share scans, through the key-value store of the process group.

Each scan has a connection of its own. A worker has no group, so its parent tells it where the store is.
"""

from __future__ import annotations

import datetime
import os
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from .._compat.processes import send_along, store_address
from ..storage import board
from .ranks import has_group

_TIMEOUT = 10.0
_ABSENT = b"\0absent"


class _Group(NamedTuple):
    address: tuple[str, int] | str
    rank: int
    world: int


_inherited: _Group | None = None


def _group() -> _Group | None:
    if has_group() and dist.get_world_size() > 1 and (address := store_address()):
        return _Group(address, dist.get_rank(), dist.get_world_size())
    return _inherited


def _hear(group: _Group) -> None:
    global _inherited
    _inherited = group


class _Board:
    def __init__(self, group: _Group) -> None:
        self.rank, self.world = group.rank, group.world
        self._prefix = f"torchrec_io/scans/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/"
        self._store: Any
        if isinstance(group.address, str):
            self._store = dist.FileStore(group.address, -1)
        else:
            socket.create_connection(group.address, _TIMEOUT).close()  # Torch would try again and again, and say so.
            timeout = datetime.timedelta(seconds=_TIMEOUT)
            self._store = dist.TCPStore(*group.address, is_master=False, timeout=timeout, wait_for_workers=False)

    def _call(self, method: Callable[..., Any], key: str, *arguments: Any) -> Any:
        try:
            return method(self._prefix + key, *arguments)
        except RuntimeError as error:  # The rank that holds the store may have finished.
            raise ConnectionError(str(error)) from None

    def get(self, key: str) -> bytes:
        """The store's own `get` would wait for a key that has just been deleted."""
        found = self._call(self._store.compare_set, key, _ABSENT, _ABSENT)
        return b"" if found == _ABSENT else found

    def set(self, key: str, value: bytes) -> None:
        self._call(self._store.set, key, value)

    def swap(self, key: str, old: bytes, new: bytes) -> bool:
        return self._call(self._store.compare_set, key, old, new) == new

    def add(self, key: str, amount: int) -> int:
        return self._call(self._store.add, key, amount)

    def delete(self, key: str) -> None:
        self._call(self._store.delete_key, key)


def _find_board() -> board.Board | None:
    try:
        return _Board(group) if (group := _group()) else None
    except (OSError, RuntimeError):
        return None


send_along(_group, _hear)  # A forked worker can read the address from the group that it has inherited.
board.find_board = _find_board
