"""Single requests to the store behind a URL. fsspec's clients connect and sign, and a module here knows each store."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

import fsspec

from .archives import ArchiveLocation
from .azure import AzureLocation
from .base import Entry, Info, Location, Search
from .gcs import GcsLocation
from .http import HttpLocation
from .hub import HubLocation
from .s3 import S3Location

__all__ = ["Entry", "Info", "Location", "Search", "locate"]

# These give old bytes under a new stamp, and we keep copies ourselves.
_CACHES = re.compile(r"(?:^|(?<=::))(?:simplecache|filecache|blockcache|cached)(?:://)?::")
_OF_WRAPPERS = (
    *("cache_storage", "cache_check", "check_files", "expiry_time", "same_names", "cache_mapper"),
    *("compression", "mode", "index_store", "target_options", "target_protocol"),
)
_BY_CLIENT = {"s3fs": S3Location, "gcsfs": GcsLocation, "adlfs": AzureLocation, "huggingface_hub": HubLocation}


def locate(url: str, options: Mapping[str, Any], search: Search | None = None) -> Location:
    """The location of a URL. Those of one `search` share what they learn, such as the commit of a branch."""
    if _CACHES.match(url):
        options = _unwrapped(options)
    url, search = _CACHES.sub("", url), search or Search()
    protocol, kind = url.partition("://")[0], Location
    if protocol in ("zip", "tar") and (outer := url.partition("::")[2]):
        outer = outer if "://" in outer else os.path.abspath(os.path.expanduser(outer))
        return ArchiveLocation(url, options, search, locate(outer, _unwrapped(options), search))
    if protocol in ("http", "https"):
        kind = HttpLocation
    elif "::" not in url and not url.startswith("hf://buckets/"):
        with contextlib.suppress(ImportError, ValueError):  # The first request says what is amiss.
            kind = _BY_CLIENT.get(fsspec.get_filesystem_class(protocol).__module__.partition(".")[0], Location)
    return kind(url, options, search)


def _unwrapped(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for what lies under the first link of a chained URL."""
    return {key: options[key] for key in options if key not in _OF_WRAPPERS} | dict(options.get("target_options") or {})
