"""What a cache says about itself, in `cache.json`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from typing import Any

from ..features import Feature
from ..storage.paths import shard_names
from .inputs import Block, block_of
from .sample import Summary

_MARK, _VERSION = "torchrec_io_cache", 1


@dataclass(frozen=True)
class Manifest:
    """
    Attributes:
        key: part of each shard's name, so that runs which disagree can never fill in each other's shards.
        fingerprint, source_records: those of what the maps are given.
        block, blocks_per_shard: the records that are mapped at once, and how many such blocks make a shard.
        num_records: None until the cache is complete.
    """

    key: str
    fingerprint: str
    source_records: int
    block: int
    blocks_per_shard: int
    features: dict[str, Feature]
    sample_ids: list[int]
    sample: Summary
    num_records: int | None = None

    @property
    def names(self) -> list[str]:
        count = max(-(-self.source_records // (self.block * self.blocks_per_shard)), 1)
        return shard_names(f"cache-{self.key}", count, ".tfrecord")

    def records_of(self, shard: int) -> range:
        size = self.block * self.blocks_per_shard
        return range(self.source_records)[shard * size : (shard + 1) * size]

    def blocks_of(self, shard: int) -> Iterator[Block]:
        own = self.records_of(shard)
        return (block_of(start, min(start + self.block, own.stop)) for start in own[:: self.block])

    def dumps(self) -> bytes:
        content = {field.name: getattr(self, field.name) for field in fields(self)}
        content["features"] = {name: asdict(feature) for name, feature in self.features.items()}
        return json.dumps({_MARK: _VERSION, **content}, default=_spelled).encode()

    @classmethod
    def loads(cls, data: bytes) -> Manifest | None:
        """None for a file that is damaged, another program's or another version's."""
        try:
            content = json.loads(data, object_hook=_meant)
            if content.pop(_MARK) != _VERSION:
                return None
            found = cls(**{**content, "features": {n: Feature(**one) for n, one in content["features"].items()}})
            counts = found.source_records + 1, found.block, found.blocks_per_shard
            is_sound = re.fullmatch(r"\w+", found.key) and all(type(count) is int and count > 0 for count in counts)
            is_sound = is_sound and all(0 <= number < found.source_records for number in found.sample_ids)
            is_sound = is_sound and all(one.keys() == {"digest", "sums"} for one in found.sample.values())
        except (ValueError, TypeError, LookupError, AttributeError):
            return None
        return found if is_sound else None


def _spelled(default: bytes | complex) -> dict[str, str]:
    return {"\0bytes": default.hex()} if isinstance(default, bytes) else {"\0complex": str(default)}


def _meant(found: dict[str, Any]) -> Any:
    if "\0bytes" in found:
        return bytes.fromhex(found["\0bytes"])
    return complex(found["\0complex"]) if "\0complex" in found else found
