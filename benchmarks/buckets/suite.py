"""The cases of the buckets suite. The server runs in this process, on the same cores as the readers."""

from __future__ import annotations

import functools
import json
import subprocess
import tempfile
from typing import Any

from .. import environments
from ..remote.server import Server
from ..remote.suite import DELAY, LINK
from . import workloads

WINDOW = 128 << 20
"""An eighth of the default. The cache is a quarter of the data, which is about 4 windows instead of the usual 32."""


def run(*arguments: Any, module: str = "jobs", environment: str | None = None, **variables: str) -> Any:
    with tempfile.TemporaryDirectory() as cache:
        command = [environments.python(environment), "-m", f"benchmarks.buckets.{module}", *map(str, arguments)]
        chosen = environments.variables(TORCHREC_IO_CACHE=cache, TQDM_DISABLE="1", **variables)
        return json.loads(subprocess.run(command, env=chosen, stdout=subprocess.PIPE, check=True).stdout)


def fetched(*names: str) -> None:
    folder = workloads.documents()
    size = sum(path.stat().st_size for path in folder.glob("d-*"))
    with Server(folder, rate=LINK, delay=DELAY) as server:
        download = run("download", server.url)
        print(
            f"\nAn epoch over {size / 1e6:,.0f} MB with a cache of a quarter of that; a download takes {download:.1f} s"
        )
        for name in names:
            for world in (1, 8):
                server.take_count()
                seconds, tokens = run("epoch", server.url, name, WINDOW, world, TORCHREC_IO_CACHE_LIMIT=str(size // 4))
                found = f"fetched {server.take_count() / size:.2f}x, at {download / seconds:.0%} of a download"
                print(f"  {name:14} on {world} rank(s): {found}, {tokens:,} tokens", flush=True)


def first() -> None:
    folder = workloads.huge()
    count = workloads.HUGE_FILES * workloads.JOINED * workloads.DOCUMENTS
    print(f"\nOpening {count:,} records: seconds to the first and to the 200th batch, and MB by the first")
    with Server(folder, rate=LINK, delay=DELAY) as server:
        for where, place in (("local", folder), ("remote", server.url)):
            for start in ("index", "stream") if where == "remote" else ("index",):
                for name in ("batch", "token batches", "pack", "chunk"):
                    one, many, more, peak = run("first_batch", place, name, start)
                    memory = f"{more:5.0f} MB above the imports, {peak:.0f} in all"
                    print(f"  {where:7}{start:7}{name:14}{one:6.1f} s{many:6.1f} s{memory}", flush=True)


def mixed() -> None:
    """A window holds 4 shards, as 1 GiB does of 256 MiB ones."""
    plain, records, steps = workloads.sorted_by_class(None), 4 * workloads.IN_A_CLASS, 32
    window = 4 * next(plain.glob("c-*")).stat().st_size
    found = {"tf.data": run(plain, records, steps, module="with_tensorflow", environment="tensorflow")}
    for kind, folder in (("plain", plain), ("gzip", workloads.sorted_by_class("gzip"))):
        with Server(folder) as server:
            for where, place in (("local", folder), ("remote", server.url)):
                found[f"{kind}, {where}"] = run("classes", place, window, steps)
    print(f"\nClasses in a batch of 256 from {workloads.CLASSES} class-sorted shards, on 1, 8 and 64 ranks")
    for name, classes in found.items():
        print(f"  {name:16}" + "".join(f"{count:8.1f}" for count in classes))


CASES = {
    **{name.split()[0]: functools.partial(fetched, name) for name in ("batch", "token batches", "pack", "mix")},
    "first": first,
    "mixed": mixed,
}
