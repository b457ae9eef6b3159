"""Single requests to the store behind a URL, through fsspec. HTTP is asked directly, as servers differ so much."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Generator, Mapping
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import fsspec
from fsspec.asyn import sync

_BLOCK = 32 << 20
_PIECE = 1 << 20
_CONNECT_SECONDS, _SILENT_SECONDS = 30, 60
_STAMPS = (
    *("ETag", "etag", "generation", "md5Hash", "sha", "blob_id", "CRC"),
    *("mtime", "LastModified", "last_modified", "modificationTime", "modify", "updated", "created"),
)

# A forked child must never free its parent's clients: closing them would take the parent's sockets off its event loop.
_clients: dict[int, Any] = {}


class Info(NamedTuple):
    """`stamp` changes when the object does, and is empty if the store gives no such thing."""

    size: int
    stamp: str
    is_folder: bool = False


class Entry(NamedTuple):
    """`info` is None if the listing does not tell it."""

    location: Location
    is_folder: bool
    info: Info | None


class Changed(Exception):
    """A reply came from another version of the object, which has the size in `args[0]`."""


def locate(url: str, options: Mapping[str, Any]) -> Location:
    return (HttpLocation if re.match("https?://", url) and "::" not in url else Location)(url, options)


class Location:
    """A URL and its options. Both may hold credentials, so it is never shown. Each process makes its own client."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self.options = url, {key: value for key, value in options.items() if key != "skip_instance_cache"}

    def moved(self, head: str) -> Location:
        """The same, but with another URL up to the end of the path."""
        return type(self)(head + self.split()[1], self.options)

    def sibling(self, name: str) -> Location:
        return self.moved(f"{self.split()[0].rpartition('/')[0]}/{self.spelled(name)}")

    @property
    def name(self) -> str:
        return self.meant(self.split()[0].rstrip("/").rpartition("/")[2])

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
        return _info(client.info(path))

    def listing(self) -> list[Entry]:
        """What the folder holds."""
        client, path = self._client()
        client.invalidate_cache()
        names = {entry["name"].rstrip("/"): _info(entry) for entry in client.ls(path, detail=True)}
        names.pop(path.rstrip("/"), None)  # Some tools mark a folder with an empty object.
        folder = self.split()[0].removesuffix("/")
        return [
            Entry(self.moved(f"{folder}/{n.rpartition('/')[2]}"), info.is_folder, info) for n, info in names.items()
        ]

    def read(self, start: int, stop: int, expected: Info) -> Generator[bytes, None, None]:
        """The bytes from `start` on, in pieces. They may end before or after `stop`."""
        client, path = self._client()
        stop = min(stop, start + _BLOCK)
        try:
            data = client.cat_file(path, start=start, end=stop)
        except OSError:
            self._expect(self.info(), expected)
            raise
        if stop == expected.size or len(data) != stop - start:  # The last check covers all the blocks before it.
            self._expect(self.info(), expected)
        if len(data) > stop - start:
            raise ValueError("the store does not serve byte ranges")
        yield data

    def upload(self, local: str) -> None:
        client, path = self._client()
        client.put_file(local, path)

    def _client(self) -> tuple[Any, str]:
        client, path = fsspec.core.url_to_fs(self.url, **self.options)
        if client.async_impl and client.cachable:
            _clients[id(client)] = client
        return client, path

    @staticmethod
    def _expect(found: Info, expected: Info) -> None:
        if found.size != expected.size or (found.stamp and expected.stamp and found.stamp != expected.stamp):
            raise Changed(found.size)


def _info(entry: Mapping[str, Any]) -> Info:
    value = next((entry[key] for key in _STAMPS if entry.get(key)), "")
    stamp = str(value.timestamp() if isinstance(value, datetime) else value).strip(
        '"'
    )  # Listings spell them otherwise.
    return Info(int(entry.get("size") or 0), stamp, entry["type"] == "directory")


class HttpLocation(Location):
    """fsspec's own reading takes a whole file for a range that the server ignored, and any failure for a 404."""

    def spelled(self, name: str) -> str:
        return quote(name)

    def meant(self, spelled: str) -> str:
        return unquote(spelled)

    def split(self) -> tuple[str, str]:
        head, mark, query = self.url.partition("?")
        return head, mark + query

    def info(self) -> Info:
        with self._request("HEAD") as reply:
            if reply.status == 404 or (reply.ok and reply.content_length):
                return self._described(reply, reply.content_length)
        with self._request("GET") as reply:  # A signed URL allows no HEAD.
            found = self._described(reply, reply.content_length or 0)
            return found if found.size else found._replace(size=sum(map(len, self._body(reply))))

    def listing(self) -> list[Entry]:
        """The links of the folder's page that lead to something in it."""
        folder = self.split()[0].removesuffix("/") + "/"
        inside = re.compile(re.escape(folder) + r"(?:\./)?((?!\.\.?/?$)[^/?#:]+/?)")
        names = {found[1] for link in self._client()[0].ls(folder, detail=False) if (found := inside.fullmatch(link))}
        return [Entry(self.moved(folder + name.rstrip("/")), name.endswith("/"), None) for name in names]

    def read(self, start: int, stop: int, expected: Info) -> Generator[bytes, None, None]:
        whole = start == 0 and stop == expected.size
        with self._request("GET", {} if whole else {"Range": f"bytes={start}-{stop - 1}"}) as reply:
            at, size = 0, reply.content_length
            if span := re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", reply.headers.get("Content-Range", "")):
                at, size = int(span[1] or 0), None if span[2] == "*" else int(span[2])
            if reply.status == 416:
                raise Changed(self.info().size)
            self._expect(self._described(reply, expected.size if size is None else size), expected)
            if at > start or (reply.status == 206 and not span):
                raise ConnectionError("the server sent another range than the one asked for")
            for piece in self._body(reply):
                if at + len(piece) > start:
                    yield piece[max(start - at, 0) :]
                at += len(piece)

    def upload(self, local: str) -> None:
        raise PermissionError("HTTP is read-only; save the index beside a local copy, and publish it with the data")

    def _described(self, reply: Any, size: int) -> Info:
        if reply.status in (404, 410):
            raise FileNotFoundError(f"HTTP {reply.status}")
        if not reply.ok:
            passing = reply.status >= 500 or reply.status in (408, 425, 429)
            raise (ConnectionError if passing else PermissionError)(f"HTTP {reply.status} {reply.reason}")
        stamp = reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")
        return Info(size, stamp.removeprefix("W/").strip('"'), reply.url.path.endswith("/") and not reply.url.query)

    @contextlib.contextmanager
    def _request(self, method: str, headers: Mapping[str, str] | None = None) -> Generator[Any, None, None]:
        client, pid = self._client()[0], os.getpid()
        import aiohttp  # By now fsspec has said how to install it, if it is absent.

        options = {"allow_redirects": True, "auto_decompress": False, "read_bufsize": _PIECE, **client.kwargs}
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity", **(headers or {})}
        if "timeout" not in client.client_kwargs:
            options.setdefault(
                "timeout", aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS)
            )

        async def send() -> Any:
            return await (await client.set_session()).request(method, client.encode_url(self.url), **options)

        reply = sync(client.loop, send)
        try:
            yield reply
        finally:
            if pid == os.getpid():
                client.loop.call_soon_threadsafe(reply.release)

    def _body(self, reply: Any) -> Generator[bytes, None, None]:
        loop = self._client()[0].loop
        while piece := sync(loop, reply.content.readany):
            yield piece
