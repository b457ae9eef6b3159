"""HTTP replies to a request for a range, and their bodies, which arrive on fsspec's event loop."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping
from typing import Any

from fsspec.asyn import sync

from ..retries import BadStatus, Changed, status_of
from .base import Info, Location, expect

PIECE = 1 << 20
CONNECT_SECONDS, SILENT_SECONDS = 30, 60
_GATHER_SECONDS = 0.05


def range_header(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}"}


def first_byte(status: int, headers: Mapping[str, str], stamp: str, start: int, expected: Info) -> int:
    """Where in the object a reply's body begins, unless it is of another version or begins after `start`."""
    at, size = 0, headers.get("content-length", "*")
    if span := re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("content-range", "")):
        at, size = int(span[1]), span[2]
    if at > start or (status == 206 and not span):
        raise ConnectionError("the server sent another range than the one asked for")
    expect(Info(expected.size if size == "*" else int(size), stamp), expected)
    return at


def from_byte(start: int, at: int, pieces: Iterable[bytes]) -> Generator[bytes, None, None]:
    """Of pieces that begin at byte `at`, the bytes from `start` on."""
    for piece in pieces:
        if at + len(piece) > start:
            yield piece[max(start - at, 0) :]
        at += len(piece)


@contextlib.contextmanager
def noticing_change(location: Location, statuses: tuple[int, ...] = (416,)) -> Generator[None, None, None]:
    """These statuses say that the object is not the one that the request was made for."""
    try:
        yield
    except Exception as error:
        if status_of(error) in statuses:
            raise Changed(location.info().size) from None
        raise


def body(loop: Any, read: Callable[[], Awaitable[bytes]]) -> Generator[bytes, None, None]:
    """What `read` gives until it gives nothing. A call into the loop is dear, so each brings several pieces."""

    async def gather(pieces: list[bytes]) -> bool:
        size, due = 0, time.monotonic() + _GATHER_SECONDS
        while size < PIECE and (not size or time.monotonic() < due):
            if not (piece := await read()):
                return False
            pieces.append(piece)
            size += len(piece)
        return True

    more = True
    while more:
        pieces: list[bytes] = []
        try:
            more = sync(loop, gather, pieces)
        except Exception:
            yield from pieces
            raise
        yield from pieces


@contextlib.contextmanager
def ending(loop: Any, end: Callable[[], Any]) -> Generator[None, None, None]:
    """Let go of a reply in the end, unless this is a forked child, to which it does not belong."""
    pid = os.getpid()
    try:
        yield
    finally:
        if pid == os.getpid():
            loop.call_soon_threadsafe(end)


@contextlib.contextmanager
def requested(
    loop: Any, session: Callable[[], Awaitable[Any]], method: str, url: Any, **options: Any
) -> Generator[Any, None, None]:
    """aiohttp's reply, whose body is left as it was sent."""

    async def send() -> Any:
        return await (await session()).request(
            method, url, **{"auto_decompress": False, "read_bufsize": PIECE} | options
        )

    reply = sync(loop, send)
    with ending(loop, reply.release):
        yield reply


def refuse_failure(reply: Any, words: str = "") -> None:
    if not reply.ok:
        raise BadStatus(reply.status, reply.headers, words or reply.reason or "")
