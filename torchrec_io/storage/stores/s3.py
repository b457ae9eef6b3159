"""S3 and its likes, through s3fs's session. Each reply names its version in its ETag."""

from __future__ import annotations

import functools
from collections.abc import Generator
from typing import Any

import fsspec
from fsspec.asyn import sync

from .base import FOLDER, Info, kept, stamp_of
from .buckets import BucketLocation, Page
from .replies import PIECE, body, ending, first_byte, from_byte, noticing_change, range_header

_CONFIG = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 256}
_OPERATIONS = {"get_object": "GetObject", "head_object": "HeadObject", "list_objects_v2": "ListObjectsV2"}


class S3Location(BucketLocation):
    def read(self, start: int, stop: int, expected: Info) -> Generator[bytes, None, None]:
        client = self._reader()
        with noticing_change(self):
            reply = self._call(client, "get_object", **range_header(start, stop))
        with ending(client.loop, reply["Body"].close):
            facts = reply["ResponseMetadata"]
            at = first_byte(facts["HTTPStatusCode"], facts["HTTPHeaders"], _stamp(reply), start, expected)
            yield from from_byte(start, at, body(client.loop, functools.partial(reply["Body"].read, PIECE)))

    def _object(self) -> Info:
        reply = self._call(self._reader(), "head_object")
        return Info(reply["ContentLength"], _stamp(reply))

    def _page(self, prefix: str, token: Any, most: int) -> Page:
        more = {"ContinuationToken": token} if token else {}
        page = self._call(self._reader(), "list_objects_v2", Prefix=prefix, Delimiter="/", MaxKeys=most, **more)
        found = [(item["Key"], Info(item["Size"], _stamp(item))) for item in page.get("Contents", ())]
        found += [(item["Prefix"], FOLDER) for item in page.get("CommonPrefixes", ())]
        return found, page["NextContinuationToken"] if page.get("IsTruncated") else None

    def _reader(self) -> Any:
        options = fsspec.config.conf.get("s3", {}) | self._own_options()
        options["config_kwargs"] = _CONFIG | (options.get("config_kwargs") or {})
        return kept(fsspec.core.url_to_fs(self.url, **options)[0])

    def _call(self, client: Any, method: str, **arguments: Any) -> Any:
        bucket, key, version = client.split_path(self.url)
        common = {**client.s3_additional_kwargs, **client.req_kw, "Bucket": bucket, "Key": key, "VersionId": version}

        async def call() -> Any:
            await client.set_session()
            s3 = await client.get_s3(bucket)
            taken = s3.meta.service_model.operation_model(_OPERATIONS[method]).input_shape.members
            return await getattr(s3, method)(**{k: v for k, v in common.items() if v and k in taken}, **arguments)

        return sync(client.loop, call)


def _stamp(item: Any) -> str:
    return stamp_of(item.get("ETag") or item.get("LastModified"))
