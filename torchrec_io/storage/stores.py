"""Single requests to the store behind a URL, through fsspec. HTTP is asked directly, as servers differ so much."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Generator, Mapping
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote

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


class Changed(Exception):
    """A reply came from another version of the object, which has the size in `args[0]`."""


def locate(url: str, options: Mapping[str, Any]) -> Location:
    return (HttpLocation if re.match("https?://", url) and "::" not in url else Location)(url, options)


class Location:
    """A URL and its options. Both may hold credentials, so it is never shown. Each process makes its own client."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self.options = url, {key: value for key, value in options.items() if key != "skip_instance_cache"}

    def sibling(self, name: str) -> Location:
        first, chain, rest = self.url.partition("::")
        return Location(f"{first.rpartition('/')[0]}/{name}{chain}{rest}", self.options)

    def split(self) -> tuple[str, str]:
        """The URL up to the end of its path, and the rest."""
        first, chain, rest = self.url.partition("::")
        return (first, chain + rest) if "://" in first else (self.url, "")

    @property
    def is_pattern(self) -> bool:
        return bool(re.search(r"[*?[]", self.split()[0]))

    def info(self) -> Info:
        client, path = self._client()
        client.invalidate_cache()
        return _info(client.info(path))

    def listing(self, pattern: bool) -> list[tuple[Location, Info | None]]:
        """What the folder holds or the pattern matches, with what the listing tells of each."""
        client, path = self._client()
        client.invalidate_cache()
        found = client.glob(path, detail=True) if pattern else {e["name"]: e for e in client.ls(path, detail=True)}
        head, rest = self.split()
        head = head.rstrip("/")
        prefix = head.removesuffix(path.strip("/")) if path.strip("/") else head + "/" * (2 if head[-1] == ":" else 1)
        if not head.endswith(path.strip("/")):
            prefix = head.partition("://")[0] + "://"
        return [(Location(prefix + name.lstrip("/") + rest, self.options), _info(e)) for name, e in found.items()]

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

    def sibling(self, name: str) -> Location:
        head, query = self.split()
        return HttpLocation(f"{head.rpartition('/')[0]}/{quote(name)}{query}", self.options)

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

    def listing(self, pattern: bool) -> list[tuple[Location, Info | None]]:
        client, (head, query) = self._client()[0], self.split()
        names = client.glob(head) if pattern else client.ls(head.rstrip("/") + "/", detail=False)
        return [(HttpLocation(name + query, self.options), None) for name in names if "?" not in name]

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
