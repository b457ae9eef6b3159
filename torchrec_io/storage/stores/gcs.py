"""Google Cloud Storage's JSON API, through gcsfs's session. An object's version is its generation."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Generator
from typing import Any
from urllib.parse import quote

from .base import FOLDER, Info, described, expect, kept
from .buckets import BucketLocation, Page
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


class GcsLocation(BucketLocation):
    def read(self, start: int, stop: int, expected: Info) -> Generator[bytes, None, None]:
        client, path = self._client()
        # An object that is stored as gzip has a size and ranges only if it is asked for as such.
        headers = {"Accept-Encoding": "gzip", **range_header(start, stop)}
        pin = {"generation": expected.stamp} if expected.stamp.isdigit() else {}
        url = client.url(path).partition("?")[0]
        with noticing_change(self, (404, 416)), self._get(client, url, headers, {"alt": "media", **pin}) as reply:
            stamp = reply.headers.get("x-goog-generation", "") if pin else ""
            at = first_byte(reply.status, reply.headers, stamp, start, expected)
            if not stamp:  # An emulator, which may not know of generations.
                expect(self.info(), expected)
            yield from from_byte(start, at, body(client.loop, reply.content.readany))

    def _object(self) -> Info:
        client, path = self._client()
        _, key, generation = client.split_path(path)
        return described(self._json(f"/{quote(key, safe='')}", generation=generation) | {"type": "file"})

    def _page(self, prefix: str, token: Any, most: int) -> Page:
        page = self._json("", prefix=prefix, delimiter="/", maxResults=most, pageToken=token)
        found = [(item["name"], described(item | {"type": "file"})) for item in page.get("items", ())]
        return found + [(folder, FOLDER) for folder in page.get("prefixes", ())], page.get("nextPageToken")

    def _client(self) -> tuple[Any, str]:
        from gcsfs.core import GCSFileSystem  # The class that fsspec picks starts gRPC, which does not survive a fork.

        options = GCSFileSystem._get_kwargs_from_urls(self.url) | self._own_options()
        return kept(GCSFileSystem(**options)), self.url.partition("://")[2]

    def _json(self, object: str, **query: Any) -> Any:
        client, path = self._client()
        url = f"{client.base}b/{quote(client.split_path(path)[0])}/o{object}"
        with self._get(client, url, {}, query, auto_decompress=True) as reply:
            return json.loads(b"".join(body(client.loop, reply.content.readany)))

    @contextlib.contextmanager
    def _get(
        self, client: Any, url: str, headers: dict[str, str], query: dict[str, Any], **options: Any
    ) -> Generator[Any, None, None]:
        import aiohttp

        client.credentials.apply(headers)
        if payer := client.requester_pays:
            query["userProject"] = payer if isinstance(payer, str) else client.project
        options["params"] = {name: value for name, value in query.items() if value}
        patient = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENT_SECONDS)
        options["timeout"] = client.requests_timeout or patient
        with requested(client.loop, client._set_session, "GET", url, headers=headers, **options) as reply:
            if not reply.ok:
                refuse_failure(reply, _message(next(body(client.loop, reply.content.readany), b"")))
            yield reply


def _message(content: bytes) -> str:
    try:
        words = str(json.loads(content)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        words = content.decode() if content.isascii() else ""
    return words + " Add requester_pays=True to storage_options" * ("requester pays" in words)
