"""What every store can do, and how it is done with no more than fsspec's own methods."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple, Self, TypeVar

import fsspec
from fsspec.registry import known_implementations

from ..retries import Changed

T = TypeVar("T")

BLOCK = 32 << 20
"""The most to ask for where a reply is held in memory."""
_STAMPS = (
    *("generation", "ETag", "etag", "md5Hash", "sha", "blob_id", "xet_hash", "CRC"),
    *("mtime", "LastModified", "last_modified", "modificationTime", "modify", "updated", "created"),
)

# A forked child must never free its parent's clients: closing them would take the parent's sockets off its event loop.
_clients: dict[int, Any] = {}


class Info(NamedTuple):
    """`stamp` changes when the object does, and is empty if the store gives no such thing."""

    size: int
    stamp: str
    is_folder: bool = False


FOLDER = Info(0, "", True)


class Entry(NamedTuple):
    """`info` is None if the listing does not tell it."""

    location: Location
    is_folder: bool
    info: Info | None


class Search:
    """What the locations of one search for files have learnt. Another process starts with nothing."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._known: dict[Hashable, tuple[threading.Lock, list[Any]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Search, ()

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave the first thread that asked."""
        if self._pid != os.getpid():
            self._known, self._pid = {}, os.getpid()
        lock, made = self._known.setdefault(key, (threading.Lock(), []))
        with lock:
            if not made:
                made.append(make())
        return made[0]

    def forget(self) -> None:
        self._known = {}


class Location:
    """A URL and its options. Both may hold credentials, so it is never shown. Each process makes its own client."""

    def __init__(self, url: str, options: Mapping[str, Any], search: Search | None = None) -> None:
        self.url, self.options = url, {key: value for key, value in options.items() if key != "skip_instance_cache"}
        self.search = search or Search()

    def moved(self, head: str) -> Self:
        """The same, but with another URL up to the end of the path."""
        other = copy.copy(self)
        other.url = head + self.split()[1]
        return other

    def sibling(self, name: str) -> Self:
        return self.moved(f"{self.split()[0].rpartition('/')[0]}/{self.spelled(name)}")

    @property
    def name(self) -> str:
        return self.meant(self.split()[0].rstrip("/").rpartition("/")[2])

    @property
    def has_ranges(self) -> bool:
        """False if reading from the middle is known to cost all that comes before it."""
        return True

    def spelled(self, name: str) -> str:
        return name

    def meant(self, spelled: str) -> str:
        return spelled

    def split(self) -> tuple[str, str]:
        """The URL up to the end of its path, and the rest."""
        first, chain, rest = self.url.partition("::")
        return (first, chain + rest) if "://" in first else (self.url, "")

    def info(self) -> Info:
        client, path = self._client()
        client.invalidate_cache()
        found = described(client.info(path))
        if client.async_impl and not found.size and not found.is_folder:  # It may be a store of objects.
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                return FOLDER if self.listing() else found
        return found

    def look(self) -> Info:
        """As `info`, but the answer may come from a listing that this search has made."""
        return self.info()

    def listing(self, start: str = "") -> list[Entry]:
        """What the folder holds. Names that do not begin with `start` may be left out."""
        client, path = self._client()
        client.invalidate_cache()
        found = ((entry["name"].rstrip("/"), described(entry)) for entry in client.ls(path, detail=True))
        return self._entries((name.rpartition("/")[2], info) for name, info in found if name != path.rstrip("/"))

    def read(self, start: int, stop: int, expected: Info) -> Generator[bytes, None, None]:
        """The bytes from `start` on, in pieces, or `Changed`. They may end before or after `stop`."""
        client, path = self._client()
        stop = min(stop, start + BLOCK)
        try:
            data = client.cat_file(path, start=start, end=stop)
        except OSError:
            expect(self.info(), expected)
            raise
        expect(self.info(), expected)
        if len(data) > stop - start:
            raise ValueError("the store does not serve byte ranges")
        yield data

    def upload(self, local: str) -> None:
        client, path = self._client()
        client.put_file(local, path)

    def _client(self) -> tuple[Any, str]:
        client, path = fsspec.core.url_to_fs(self.url, **(self.options if "::" in self.url else self._own_options()))
        return kept(client), path

    def _own_options(self) -> dict[str, Any]:
        """Options may stand under the name of their protocol, as they must in a chained URL."""
        plain = {k: v for k, v in self.options.items() if not (k in known_implementations and isinstance(v, dict))}
        return plain | self.options.get(self.url.partition("://")[0], {})

    def _entries(self, named: Iterable[tuple[str, Info]]) -> list[Entry]:
        """Some tools mark a folder with an empty object of its name, which is left out."""
        found, folder = dict.fromkeys(pair for pair in named if pair[0]), self.split()[0].removesuffix("/")
        folders = {name for name, info in found if info.is_folder}
        files = [(name, info) for name, info in found if not info.is_folder and (info.size or name not in folders)]
        every = [*((name, FOLDER) for name in sorted(folders)), *files]
        return [Entry(self.moved(f"{folder}/{name}"), info.is_folder, info) for name, info in every]


def kept(client: Any) -> Any:
    if client.async_impl and client.cachable:
        _clients[id(client)] = client
    return client


def expect(found: Info, expected: Info) -> None:
    if found.size != expected.size or (found.stamp and expected.stamp and found.stamp != expected.stamp):
        raise Changed(found.size)


def stamp_of(value: Any) -> str:
    """An ETag or a time, which listings and replies spell in different ways."""
    return str(value.timestamp() if isinstance(value, datetime) else value or "").removeprefix("W/").strip('"')


def described(entry: Mapping[str, Any]) -> Info:
    stamp = stamp_of(next((entry[key] for key in _STAMPS if entry.get(key)), ""))
    return Info(int(entry.get("size") or 0), stamp, entry["type"] == "directory")
