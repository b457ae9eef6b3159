"""`cache`."""

from __future__ import annotations

from ..explore.tables import byte_size, counted
from ..storage import cache
from .output import say, write_json


def show(as_json: bool) -> None:
    sizes = [(path.name.startswith(cache.COPY), status.st_size) for path, status in cache.entries()]
    used, copies = sum(size for _, size in sizes), sum(size for is_copy, size in sizes if is_copy)
    if as_json:
        facts = {"entries": len(sizes), "bytes": used, "copies_bytes": copies, "limit_bytes": cache.limit()}
        write_json([{"directory": str(cache.directory()), **facts}])
        return
    say(
        f"Directory  {cache.directory()}",
        f"Used       {byte_size(used)} of {byte_size(cache.limit())}, in {counted(len(sizes), 'file')}",
        f"Indexes    {byte_size(used - copies)}",
        f"Copies     {byte_size(copies)} (of compressed and remote files)",
    )


def clear(as_json: bool) -> None:
    freed = cache.clear()
    if as_json:
        write_json([{"directory": str(cache.directory()), "freed_bytes": freed}])
    else:
        say(f"Freed {byte_size(freed)} in {cache.directory()}")
