"""Damages MindRecord files at random: each must be read, or be refused with a `RecordError`.

    python tests/formats/mindrecord/fuzz_mindrecord.py SECONDS [SEED]

As a script it runs with numba's bounds checks, a cap on memory and a cap on the time for one input.
"""

import os
import sys

if __name__ == "__main__":
    os.environ["NUMBA_BOUNDSCHECK"] = "1"

import collections
import faulthandler
import itertools
import json
import random
import resource
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from mindrecord_support import random_case, write

from torchrec_io import Feature, RecordError
from torchrec_io.columns.column import to_records
from torchrec_io.features import Request
from torchrec_io.formats.mindrecord import storing
from torchrec_io.formats.mindrecord.schema import schema_as_json
from torchrec_io.formats.mindrecord.shards import find_shards
from torchrec_io.formats.mindrecord.source import MindRecordSource

MEMORY = 4 << 30
HEADER_SIZE = 1 << 14
VALUES = [
    0,
    1,
    -1,
    2,
    7,
    8,
    9,
    255,
    1 << 15,
    1 << 28,
    1 << 31,
    1 << 63,
    -(1 << 63),
    1 << 80,
    0.5,
    None,
    True,
    "",
    [],
    {},
]
VALUES += ["2.0", "int32", "int64", "float32", "bytes", "string", "RAW_DATA", "BLOB_DATA", "key", "../x", "\ud800"]
VALUES += [[-1], [0], [1 << 27, -1], [None, None], [None, None, None], [None, 1 << 27], "uint8", "str", "complex64"]
TAGS = b"\x00\x01\x7f\x80\x81\x8f\xa0\xbf\xc0\xca\xcb\xcc\xcf\xd0\xd3\xd9\xda\xdb\xde\xdf\xff"


def specimens(folder):
    """Sound files, each with the ranges that hold records."""
    made = []
    for seed in range(12):
        schema, calls = random_case(seed)
        made += write(folder / f"seed{seed}", calls[0][: 70 if seed % 4 == 0 else 4], 1, schema)
    converted = {
        "steps": (Feature("int16", (None, None, None, 2)), [[np.ones((2, 2))], []]),
        "words": (Feature("str", (None, None)), [["a", "é"], []]),
        "image": (Feature("uint8", "shape"), np.ones((2, 3), "uint8")),
        "flags": (Feature("bool", (2, None)), np.ones((2, 1), bool)),
    }
    stored = storing.plan_all({name: feature for name, (feature, _) in converted.items()})
    row = {key: part for name, (_, value) in converted.items() for key, part in stored[name].split(name, value).items()}
    schema = schema_as_json(storing.schema_for(stored))
    made += 3 * write(folder / "converted", [row] * 3, 1, schema, desc=storing.to_desc(stored))
    headers = [find_shards(path)[0].header for path in made]
    ranges = [[(header.start_of(page), size) for page, size in header.used().items()] for header in headers]
    return [(Path(path).read_bytes(), used) for path, used in zip(made, ranges)]


def damage_json(rng, node):
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    child = node[key]
    if isinstance(child, str) and child.startswith("{"):
        node[key] = json.dumps(damage_json(rng, json.loads(child)))
    elif child and isinstance(child, dict | list) and rng.random() < 0.9:
        damage_json(rng, child)
    elif rng.random() < 0.1:
        del node[key]
    else:
        node[key] = child + rng.randint(-9, 9) if type(child) is int and rng.random() < 0.5 else rng.choice(VALUES)
    return node


def damaged(rng, content, ranges):
    data, way = bytearray(content), rng.random()
    length = int.from_bytes(data[:8], "little")
    if way < 0.03:
        return data[: rng.randrange(len(data))]
    if way < 0.35:
        header = json.loads(data[8 : 8 + length])
        damage_json(rng, header[rng.choice(["schema", "page"])] if way < 0.28 else header)
        text = json.dumps(header).encode()
        data[:HEADER_SIZE] = (len(text).to_bytes(8, "little") + text).ljust(HEADER_SIZE, b"\0")
        return data
    for _ in range(rng.choice([1, 1, 2, 6])):
        start, size = (0, 8 + length) if way < 0.42 else rng.choice(ranges)
        at = start + rng.randrange(min(size, rng.choice([48, 200, size])))
        word = rng.choice([0, 1, size, 1 << 31, (1 << 32) - 1, (1 << 63) - 1, (1 << 64) - 8])
        flipped, tag = bytes([data[at] ^ 1 << rng.randrange(8)]), bytes([rng.choice(TAGS)])
        patch = rng.choice([flipped, flipped, tag, tag, word.to_bytes(8, rng.choice(["little", "big"]))])
        data[at : at + len(patch)] = patch
    return data


def fuzz(folder, seed, inputs=None, seconds=None, watch=lambda: None):
    rng, sound, counts, path = random.Random(seed), specimens(folder), collections.Counter(), folder / "input"
    deadline = time.monotonic() + (seconds or float("inf"))
    for _ in itertools.count() if inputs is None else range(inputs):
        if time.monotonic() > deadline:
            break
        path.write_bytes(damaged(rng, *rng.choice(sound)))
        watch()
        try:
            source = MindRecordSource(find_shards(path), Request({}, True)).remade(sampled=1 << 62)
            source.skipping(rng.choice([0, 0, 1000]))
            names = [name for name in source.features if rng.random() < 0.8] or None
            assert len(to_records(source.read(np.arange(len(source))[::-1], names))) == len(source)
            counts["read"] += 1
        except (RecordError, FileNotFoundError):  # A damaged header may name shards that are not there.
            counts["refused"] += 1
    return counts


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    work = Path(tempfile.mkdtemp(prefix="fuzz_mindrecord"))
    print(f"The input in hand is {work / 'input'}")
    found = fuzz(
        work,
        int(sys.argv[2]) if sys.argv[2:] else random.randrange(1 << 32),
        seconds=float(sys.argv[1]),
        watch=lambda: faulthandler.dump_traceback_later(60, exit=True),
    )
    shutil.rmtree(work)
    print(f"{found.total()} inputs: {found['read']} read, {found['refused']} refused")
