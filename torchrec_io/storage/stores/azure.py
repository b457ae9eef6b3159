"""Azure Blob Storage, through adlfs's session. Each reply names its version in its ETag."""

from __future__ import annotations

import re
from collections.abc import Generator
from typing import Any

from fsspec.asyn import sync

from .base import BLOCK, FOLDER, Info, expect, stamp_of
from .buckets import BucketLocation, Page
from .replies import noticing_change


class AzureLocation(BucketLocation):
    def read(self, start: int, stop: int, expected: Info) -> Generator[bytes, None, None]:
        client, path = self._client()
        from azure.storage.blob import VERSION

        container, key, version = client.split_path(path)
        options = _options(client)
        if tuple(map(int, re.findall(r"\d+", VERSION)[:2])) >= (12, 27):  # Older ones always inflate what is gzip.
            options["decompress"] = False

        async def download() -> bytes:
            blob = client.service_client.get_blob_client(container, key)
            reply = await blob.download_blob(start, min(stop - start, BLOCK), version_id=version, **options)
            size = int(reply.properties.content_range.rpartition("/")[2])
            expect(Info(size, stamp_of(reply.properties.etag)), expected)
            return await reply.readall()

        with noticing_change(self):
            data = sync(client.loop, download)
        yield data

    def _object(self) -> Info:
        client, path = self._client()
        container, key, version = client.split_path(path)
        blob = client.service_client.get_blob_client(container, key)
        return _info(sync(client.loop, lambda: blob.get_blob_properties(version_id=version, **_options(client))))

    def _page(self, prefix: str, token: Any, most: int) -> Page:
        client, path = self._client()

        async def page() -> Page:
            container = client.service_client.get_container_client(client.split_path(path)[0])
            blobs = container.walk_blobs(prefix or None, ["metadata"], results_per_page=most, **_options(client))
            pages = blobs.by_page(token)
            found = [(item.name, _info(item)) async for item in await anext(pages)]
            return found, pages.continuation_token

        return sync(client.loop, page)


def _options(client: Any) -> dict[str, Any]:
    given = client.storage_options
    return {"retry_total": 0} | {k: given[k] for k in ("timeout", "connection_timeout", "read_timeout") if given.get(k)}


def _info(item: Any) -> Info:
    marks = {name.lower(): value for name, value in (getattr(item, "metadata", None) or {}).items()}
    if not hasattr(item, "size") or "true" in (marks.get("hdi_isfolder"), marks.get("is_directory")):
        return FOLDER
    return Info(item.size, stamp_of(item.etag))
