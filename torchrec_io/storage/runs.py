"""Which records go to which shard."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Iterator


class Runs:
    """Gives each shard a consecutive run of `total` records, as evenly as can be. The last takes any beyond those."""

    def __init__(self, total: int, shards: int) -> None:
        share, spare = divmod(total, shards)
        self._stops = [*(share * shard + min(shard, spare) for shard in range(1, shards)), sys.maxsize]
        self._done = 0

    def cut(self, count: int) -> Iterator[tuple[int, slice]]:
        """The shards of the next `count` records, each with its part of them."""
        first = self._done
        while (start := self._done) < first + count:
            shard = bisect.bisect_right(self._stops, start)
            self._done = min(self._stops[shard], first + count)
            yield shard, slice(start - first, self._done - first)
