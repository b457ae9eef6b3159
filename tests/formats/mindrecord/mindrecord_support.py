"""Small sets, random schemas, and a plain form in which rows from any reader can be compared."""

import hashlib

import numpy as np

from torchrec_io.mindrecord import FileReader, FileWriter

SCHEMA = {"n": {"type": "int64"}, "text": {"type": "string"}, "data": {"type": "bytes"}}
SCHEMA["ids"] = {"type": "int32", "shape": [-1]}


def rows(count, start=0):
    return [
        {"n": n, "text": f"row {n}", "data": bytes([n % 256]) * (n % 50), "ids": np.arange(n % 9, dtype="int32") * n}
        for n in range(start, start + count)
    ]


def small_writer(path, shards=1, schema=SCHEMA, desc=None, **options):
    writer = FileWriter(path, shards, **options)
    writer.set_header_size(1 << 14)
    writer.set_page_size(1 << 15)
    writer.add_schema(schema, desc)
    return writer


def write(path, data, shards=1, schema=SCHEMA, **options):
    with small_writer(path, shards, schema, **options) as writer:
        writer.write_raw_data(data)
    return writer.paths


def read(path, **options):
    return plain(FileReader(path, **options).get_next())


def plain(records):
    def simple(value):
        if isinstance(value, bytes):
            return {"sha256": hashlib.sha256(value).hexdigest(), "size": len(value)}
        return value if not hasattr(value, "tolist") else value.tolist() if value.size else []

    return [{name: simple(value) for name, value in record.items()} for record in records]


def random_case(seed):
    """A schema, and the rows for three calls. Field `key` numbers the rows."""
    rng = np.random.default_rng(seed)
    schema = {"key": {"type": "int64"}}
    for name in rng.choice(["A", "_b", "a10", "a9", "id", "z" * 40, "label", "Y_1"], rng.integers(1, 8), replace=False):
        kind = str(rng.choice(["int32", "int64", "float32", "float64", "string", "bytes"]))
        schema[str(name)] = {"type": kind}
        if kind[-1].isdigit() and rng.random() < 0.6:
            schema[name]["shape"] = [[-1], [1, -1], [2, 2], [-1, 3], [2, -1, 2], [5]][rng.integers(6)]

    def value(type, shape=None):
        if type == "bytes":
            return rng.bytes(rng.integers(1, 2500))
        if type == "string":
            return "é✓x" * rng.integers(0, 300)
        size = [int(rng.integers(1, 40)) if n < 0 else n for n in shape or ()]
        if type.startswith("float"):
            made = np.asarray(rng.integers(-999, 999, size) + 0.5 + rng.integers(1, 4, size) / 8, type)
        else:
            info = np.iinfo(type)
            made = np.asarray(rng.integers(info.min, info.max, size) >> rng.integers(0, info.bits, size), type)
        return made if shape else made.item()

    made = [{name: value(**spec) for name, spec in schema.items()} | {"key": key} for key in range(120)]
    return schema, [made[:70], made[70:71], made[71:]]
