"""HTTP servers. fsspec's own reading takes a whole file for a range that was ignored, and any failure for a 404."""

from __future__ import annotations

import contextlib
import html
import re
from collections.abc import Generator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import fsspec

from .base import Entry, Info, Location, kept, stamp_of
from .replies import (
    CONNECT_SECONDS,
    SILENT_SECONDS,
    body,
    first_byte,
    from_byte,
    noticing_change,
    range_header,
    refuse_failure,
    requested,
)

_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))|(https?://[^\s"'<>]+)""", re.I)
_NOT_RELATIVE = re.compile(r"/|[\w+.-]+://|(?:mailto|javascript|tel|data):", re.I)


class HttpLocation(Location):
    _encoding = "identity"

    def spelled(self, name: str) -> str:
        return quote(name)

    def meant(self, spelled: str) -> str:
        return unquote(spelled)

    def split(self) -> tuple[str, str]:
        head, mark, query = self.url.partition("?")
        return head, mark + query

    def info(self) -> Info:
        self._encoding = "identity"
        with self._request("HEAD") as reply:
            if reply.status in (404, 429) or (reply.ok and self._size(reply)):
                return self._described(reply, self._size(reply))
        with self._request("GET") as reply:  # A signed URL allows no HEAD.
            found = self._described(reply, self._size(reply))
            return found if found.size else found._replace(size=sum(map(len, self._body(reply))))

    def listing(self, start: str = "") -> list[Entry]:
        """The links of the folder's page that lead to something in it."""
        folder = self.split()[0].removesuffix("/") + "/"
        with self.moved(folder)._request("GET", auto_decompress=True) as reply:
            refuse_failure(reply)
            is_page = "Content-Type" not in reply.headers or "html" in reply.content_type
            page = b"".join(self._body(reply)).decode(errors="replace") if is_page else ""
        base, names = urlsplit(str(reply.url)), {}
        for link in (html.unescape("".join(groups)).strip() for groups in _LINK.findall(page)):
            with contextlib.suppress(ValueError):  # A name with a colon would pass for a scheme without the dot.
                target = urlsplit(urljoin(base.geturl(), link if _NOT_RELATIVE.match(link) else f"./{link}"))
                parent, _, name = target.path.removesuffix("/").rpartition("/")
                if name and target.hostname == base.hostname and unquote(parent) == unquote(base.path).rstrip("/"):
                    names[unquote(name)] = Entry(self.moved(folder + name), target.path.endswith("/"), None)
        return list(names.values())

    def read(self, start: int, stop: int, expected: Info) -> Generator[bytes, None, None]:
        with self._request("GET", {} if stop - start == expected.size else range_header(start, stop)) as reply:
            with noticing_change(self):
                stamp = self._described(reply, 0).stamp
            yield from from_byte(
                start, first_byte(reply.status, reply.headers, stamp, start, expected), self._body(reply)
            )

    def upload(self, local: str) -> None:
        raise PermissionError("HTTP is read-only; save the index beside a local copy, and publish it with the data")

    def _size(self, reply: Any) -> int:
        """Google's servers inflate what is stored as gzip, with no length or ranges, unless it is asked for as such."""
        if reply.headers.get("x-goog-stored-content-encoding") == "gzip":
            if stored := reply.headers.get("x-goog-stored-content-length"):
                self._encoding = "gzip"
                return int(stored)
        return reply.content_length or 0

    def _described(self, reply: Any, size: int) -> Info:
        refuse_failure(reply)
        stamp = stamp_of(reply.headers.get("ETag") or reply.headers.get("Last-Modified"))
        is_page = not reply.url.query or reply.content_type == "text/html"  # A query may also choose a download.
        return Info(size, stamp, reply.url.path.endswith("/") and is_page)

    def _client(self) -> tuple[Any, str]:
        return kept(fsspec.filesystem(self.url.partition("://")[0], **self._own_options())), self.url

    def _request(
        self, method: str, headers: Mapping[str, str] | None = None, **more: Any
    ) -> contextlib.AbstractContextManager[Any]:
        client = self._client()[0]
        import aiohttp  # By now fsspec has said how to install it, if it is absent.

        options = {"allow_redirects": True, **client.kwargs, **more}
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": self._encoding, **(headers or {})}
        if "timeout" not in client.client_kwargs:
            options.setdefault("timeout", aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENT_SECONDS))
        return requested(client.loop, client.set_session, method, client.encode_url(self.url), **options)

    def _body(self, reply: Any) -> Generator[bytes, None, None]:
        return body(self._client()[0].loop, reply.content.readany)
