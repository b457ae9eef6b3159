"""A shard's header: JSON that holds the schema, the set's file names and the table of pages."""

from __future__ import annotations

import itertools
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...errors import CorruptRecordError, Place, SchemaError
from ...storage.compression import refuse_other_codecs
from ...storage.datafile import DataFile
from ...storage.paths import refuse_lfs_pointer
from .schema import Schema, parse_schema, schema_as_json

PREFIX = 8
"""The bytes of the length in front of the header and of each record."""

MIN_HEADER, DEFAULT_HEADER, MAX_HEADER = 16 << 10, 16 << 20, 128 << 20
MIN_PAGE, DEFAULT_PAGE, MAX_PAGE = 32 << 10, 32 << 20, 256 << 20

_MAX_SHARDS = 4096
_ENCRYPTED = re.compile(rb"\0{4}[A-Z0-9-]{7}ENCRYPT")
_TRAILER = 18
START = rb'....\0\0\0\0\{\s*"'


class Group(NamedTuple):
    """The rows of one blob page, whose raw records lie together in a raw page. Offsets count from a page's start."""

    rows: int
    blob_page: int
    blob_stop: int
    raw_page: int
    raw_start: int
    raw_stop: int


@dataclass(frozen=True)
class Header:
    schema: Schema
    desc: str
    index_fields: tuple[str, ...]
    addresses: tuple[str, ...]
    shard: int = 0
    header_size: int = DEFAULT_HEADER
    page_size: int = DEFAULT_PAGE
    version: str = "3.0"
    groups: tuple[Group, ...] = ()

    @property
    def rows(self) -> int:
        return sum(group.rows for group in self.groups)

    @property
    def packs_integers(self) -> bool:
        return self.version == "3.0"

    def start_of(self, page: int) -> int:
        return self.header_size + page * self.page_size

    def used(self) -> dict[int, int]:
        """The bytes in use of each page that has any."""
        used = {group.blob_page: group.blob_stop for group in self.groups}
        for group in self.groups:
            used[group.raw_page] = max(used.get(group.raw_page, 0), group.raw_stop)
        return used

    def to_bytes(self) -> bytes:
        blobs = [name for name, field in self.schema.items() if field.is_blob]
        content = {
            "header_size": self.header_size,
            "index_fields": [{"index_field": name, "schema_id": 0} for name in self.index_fields] or None,
            "page": self._pages() or None,
            "page_size": self.page_size,
            "compression_size": 0,
            "schema": [{"blob_fields": blobs, "desc": self.desc, "schema": schema_as_json(self.schema)}],
            "shard_addresses": self.addresses,
            "shard_id": self.shard,
            "statistics": None,
            "version": self.version,
        }
        text = json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()
        return len(text).to_bytes(PREFIX, "little") + text

    def _pages(self) -> list[dict[str, Any]]:
        used, raw_ids, first = self.used(), itertools.count(), 0
        pages: list[dict[str, Any]] = [
            {"end_row_id": 0, "page_id": page, "page_size": used.get(page, 0), "page_type": "RAW_DATA"}
            | {"page_type_id": 0, "row_group_ids": [], "shard_id": self.shard, "start_row_id": 0}
            for page in range(max(used, default=-1) + 1)
        ]
        for number, group in enumerate(self.groups):
            pages[group.raw_page]["row_group_ids"].append({"id": number, "offset": group.raw_start})
            blob = pages[group.blob_page]
            blob.update(page_type="BLOB_DATA", page_type_id=number, row_group_ids=[{"id": 0, "offset": 0}])
            blob.update(start_row_id=first, end_row_id=(first := first + group.rows))
        for page in pages:
            if page["page_type"] == "RAW_DATA":
                page["page_type_id"] = next(raw_ids)
        return pages


def is_data(file: DataFile) -> bool:
    """Whether a file with the name of a side file is a shard, even a damaged one."""
    with file.open() as stream:
        return bool(re.search(r"\.mindrecord\d*$", file.name) or re.match(START, stream.read(64), re.DOTALL))


def read_header(file: DataFile) -> Header:
    """A header all of whose pages are known to lie inside the file."""
    place = Place(file.path, offset=0)
    with file.open() as stream:
        start = stream.read(64)
        size = int.from_bytes(start[:PREFIX], "little")
        if start[PREFIX : PREFIX + 1] != b"{" or not 0 < size <= min(file.size, MAX_HEADER) - PREFIX:
            refuse_lfs_pointer(file, start)
            refuse_other_codecs(file, start)
            stream.seek(max(file.size - _TRAILER, 0))
            raise CorruptRecordError(_why_no_header(start, stream.read(_TRAILER)), place)
        stream.seek(PREFIX)
        text = stream.read(size)
    try:
        header = _parse(json.loads(text), PREFIX + size)
    except _Unsupported as error:
        raise CorruptRecordError(str(error), place) from None
    except SchemaError as error:
        raise CorruptRecordError(f"the header's schema is damaged: {error.cause}", place, error.feature) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CorruptRecordError(f"the MindRecord header is damaged ({cause})", place) from None
    end = max((header.start_of(page) + size for page, size in header.used().items()), default=0)
    if end > file.size:
        cause = f"the file is cut short: its pages end at byte {end}"
        raise CorruptRecordError(cause, Place(file.path, offset=file.size))
    return header


def _why_no_header(start: bytes, trailer: bytes) -> str:
    if _ENCRYPTED.fullmatch(trailer):
        mode = trailer[4:11].decode()
        return f"the file is encrypted ({mode}), which is not supported; have MindSpore write it without a key"
    if not start:
        return "the file is empty, and even a MindRecord file without rows has a header"
    if start.startswith(b"SQLite format"):
        return "this is an SQLite index; give the data file, whose name lacks '.db'"
    if not any(start):
        return "the file has no header, as when its writer never called commit()"
    if start[PREFIX : PREFIX + 2] == b'{"':
        return "the file is cut short within its header, or the header's length is damaged"
    return f"this is not a MindRecord file, or it is compressed or damaged: it starts with {start[:12]!r}"


class _Unsupported(Exception):
    pass


def _parse(content: dict[str, Any], length: int) -> Header:
    if content["version"] not in ("2.0", "3.0"):
        raise _Unsupported(f"MindRecord version {content['version']!r:.20} is not supported, only 2.0 and 3.0")
    (entry,) = content["schema"]
    if any(spec["type"] in ("number", "array") for spec in entry["schema"].values()):
        raise _Unsupported("the file is in the pre-release format (types 'number' and 'array'), which is not supported")
    schema, addresses = parse_schema(entry["schema"]), content["shard_addresses"]
    if sorted(entry["blob_fields"] or ()) != [name for name, field in schema.items() if field.is_blob]:
        raise ValueError("its blob fields are not those of its schema")
    names = tuple(address.rpartition("/")[2] for address in addresses)
    if not isinstance(addresses, list) or len(set(names)) != len(names) or len(names) > _MAX_SHARDS:
        raise ValueError(f"its shard names repeat, or are over {_MAX_SHARDS}")
    if any(name in ("", ".", "..") or "\0" in name or len(name.encode()) > 255 for name in names):
        raise ValueError("one of its shard names is no file name")
    indexed = tuple(item["index_field"] for item in content["index_fields"] or ())
    if any(schema[name].is_blob for name in indexed):
        raise ValueError("it has an index on a blob field")
    page_size = _number(content, "page_size", 1, MAX_PAGE)
    return Header(
        schema,
        str(entry.get("desc") or ""),
        indexed,
        names,
        _number(content, "shard_id", 0, len(names) - 1),
        _number(content, "header_size", length, MAX_HEADER),
        page_size,
        content["version"],
        _groups(content["page"] or [], page_size),
    )


def _number(entry: dict[str, Any], key: str, least: int, most: int) -> int:
    value = entry[key]
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{key} is {value!r:.30}, but must be from {least} to {most}")
    return value


def _groups(pages: list[dict[str, Any]], page_size: int) -> tuple[Group, ...]:
    raw_ranges: dict[int, tuple[int, int, int]] = {}
    for number, page in enumerate(pages):
        _number(page, "page_id", number, number)
        stop = _number(page, "page_size", 0, page_size)
        if page["page_type"] == "RAW_DATA":
            for held in reversed(page["row_group_ids"] or ()):
                if held["id"] in raw_ranges:
                    raise ValueError(f"row group {held['id']!r:.30} is listed twice")
                raw_ranges[held["id"]] = number, _number(held, "offset", 0, stop), stop
                stop = held["offset"]
        elif page["page_type"] != "BLOB_DATA":
            raise ValueError(f"page {number} has the unknown type {page['page_type']!r:.30}")
    groups, first = [], 0
    for page in pages:
        if page["page_type"] == "BLOB_DATA":
            if page["page_type_id"] not in raw_ranges:
                raise ValueError(f"no raw page holds row group {page['page_type_id']!r:.30}")
            raw_page, start, stop = raw_ranges.pop(page["page_type_id"])
            most = min(page["page_size"], stop - start) // PREFIX
            rows = _number(page, "end_row_id", first, first + most) - _number(page, "start_row_id", first, first)
            groups.append(Group(rows, page["page_id"], page["page_size"], raw_page, start, stop))
            first += rows
    if raw_ranges:
        raise ValueError("a row group has no blob page")
    return tuple(groups)
