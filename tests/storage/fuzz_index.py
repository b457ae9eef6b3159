"""Fuzzes index files: cached, saved beside the data, and given. `python tests/storage/fuzz_index.py SECONDS [SEED]`.

Every run must give exactly the data or a `RecordError`. Some saved indexes are changed and given a right checksum.
"""

import os
import sys

if __name__ == "__main__":
    os.environ["NUMBA_BOUNDSCHECK"] = "1"

import itertools
import random
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from torchrec_io import RecordError, TFRecordWriter
from torchrec_io.formats.tfrecord.source import TFRecordSource
from torchrec_io.storage import cache, saved
from torchrec_io.storage.datafile import DataFile
from torchrec_io.storage.entries import OFFSETS
from torchrec_io.storage.pages import pack

ODD_NUMBERS = [-1, 0, 1, 15, 16, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]
ODD_VALUES = [*ODD_NUMBERS, 2**64, None, True, 1.5, "", "gzip", "zlib", "\ud800", [], [1], {}]


def mutated(rng, content):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, way = rng.randrange(len(content) + 1), rng.randrange(5)
        if way == 0:
            del content[at : at + rng.choice([1, 8, 10_000])]
        elif way == 1:
            content[at:at] = rng.choice([rng.randbytes(4), b"%d" % rng.choice(ODD_NUMBERS), b"\n", b" ", content[:20]])
        else:
            content[at : at + 1] = bytes([rng.choice([rng.randrange(256), rng.choice(b"0123456789 \n-")])])
    return bytes(content)


def forge(rng, path):
    """Changes a saved index, all but the format's own summary, and keeps its checksums right."""
    rows = saved.read_rows(DataFile.at(str(path)))
    packed, table = [bytes(row.entry.packed()) for row in rows], [[*row[:-1], row.entry.note] for row in rows]
    number, way = rng.randrange(len(rows)), rng.randrange(4)
    entry, note = rows[number].entry, table[number][-1]
    if way == 0:
        fields = rng.choice([table[number], note["offsets"]])
        at = rng.randrange(len(fields))
        fields[at] = rng.choice([*ODD_VALUES, fields[at] - 1 if isinstance(fields[at], int) else None])
    elif way == 1:
        offsets, out = entry.values(entry.packing(OFFSETS)), bytearray()
        at = rng.randrange(len(offsets))
        offsets[at] = rng.choice([*ODD_NUMBERS[:7], offsets[at] + rng.randint(-20, 20), offsets[at - 1]])
        note["offsets"] = pack(offsets, 1, entry.seed, out)
        packed[number], note["packed"] = out, len(out)
    elif way == 2:
        key = rng.choice([key for key in note if key != "summary"])
        note[key] = rng.choice([*ODD_VALUES, note[key] - 1 if isinstance(note[key], int) else None])
    else:
        table = rng.choice([table[:1], table[::-1], table * 2, *ODD_VALUES])
    with open(path, "wb") as out:
        out.write(b"".join(packed))
        saved.write_table(table, out)


def fuzz(folder, seed, count=None, seconds=float("inf")):
    rng, outcomes, deadline = random.Random(seed), Counter(), time.monotonic() + seconds
    with TFRecordWriter(folder / "data" / "x", shards=2) as writer:
        writer.write_batch({"ids": [np.arange(i) for i in range(1, 13)]})
    files = sorted((folder / "data").iterdir())

    def records(index=None):
        source = TFRecordSource.open(files, raw=True, index=index)
        return source.read(np.arange(len(source)))["record"].values.tolist() if len(source) else []

    expected, source = records(), TFRecordSource.open(files, raw=True)
    ((cached, _),) = cache.entries()
    beside, given = Path(source.save_index()[0]), [folder / "0.idx", folder / "1.idx"]
    table = np.column_stack(source.index.ranges(np.arange(len(source))))
    for number, path in enumerate(given):
        np.savetxt(path, table[table[:, 0] == number, 1:], "%d")
    intact = {path: path.read_bytes() for path in (cached, beside, *given)}
    for _ in itertools.islice(itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()), count):
        cache.clear()
        path = rng.choice([cached, beside, beside, *given])
        path.write_bytes(intact[path])
        forged = path == beside and rng.random() < 0.7
        forge(rng, path) if forged else path.write_bytes(mutated(rng, intact[path]))
        try:
            assert records(given if path in given else None) == expected, path.read_bytes()
            outcomes["read"] += 1
        except RecordError:
            assert forged or path in given, path.read_bytes()
            outcomes["refused"] += 1
        path.write_bytes(intact[path])
    return outcomes


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCHREC_IO_CACHE"] = f"{scratch}/cache"
        found = fuzz(Path(scratch), int(sys.argv[2]) if len(sys.argv) > 2 else 0, seconds=float(sys.argv[1]))
    print(f"{found.total()} inputs: {dict(found)}")
