"""Helpers for tests. The TFRecord bytes here are built by hand and with the `crc32c` package, not by our writer."""

import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import crc32c
import numpy as np
import torch

import torchrec_io as rio

ROOT = Path(__file__).resolve().parent.parent


def varint(value):
    value, out = value & (1 << 64) - 1, bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def field(number, *content):
    body = b"".join(content)
    return varint(number << 3 | 2) + varint(len(body)) + body


def ints(*values):
    return field(3, field(1, *map(varint, values)) if values else b"")


def floats(*values):
    return field(2, field(1, struct.pack(f"<{len(values)}f", *values)) if values else b"")


def strings(*values):
    return field(1, *(field(1, value) for value in values))


def entry(key, value):
    return field(1, field(1, key.encode()), field(2, value))


def example(**features):
    """Values are Feature messages, or lists of them for a feature list."""
    context = [entry(k, v) for k, v in features.items() if not isinstance(v, list)]
    lists = [entry(k, b"".join(field(1, step) for step in v)) for k, v in features.items() if isinstance(v, list)]
    return field(1, *context) + (field(2, *lists) if lists else b"")


def masked(data):
    crc = crc32c.crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def framed(payloads):
    return b"".join((n := struct.pack("<Q", len(p))) + masked(n) + p + masked(p) for p in payloads)


def write_payloads(path, payloads):
    Path(path).write_bytes(framed(payloads))
    return path


def real_files(folder):
    """What to open for a case of real data. One is a single shard of 512, which has to be named."""
    return next(folder.glob("*-of-00512"), folder)


def length_of(i):
    return 1 + i * 7919 % 23


def write_numbered(folder, counts, first=0):
    """Files of these many records, each with its number as `id` and `length_of(id)` times in `x`."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for file, count in enumerate(counts):
        payloads = [example(id=ints(i), x=ints(*[i] * length_of(i))) for i in range(first, first + count)]
        write_payloads(Path(folder, f"part-{file:03}.tfrecord"), payloads)
        first += count
    return folder


def numbered(folder, counts, first=0):
    features = {"id": rio.Feature("int64"), "x": rio.Feature("int64", (None,))}
    return rio.TFRecordDataset(write_numbered(folder, [counts] if isinstance(counts, int) else counts, first), features)


def ids_of(item):
    """The records in a record, a batch or packed rows."""
    ids = np.asarray(item["id"])
    if "id_length" in item and ids.ndim == 2:
        return [i for row, n in zip(ids.tolist(), item["id_length"].tolist()) for i in row[:n]]
    return ids.ravel().tolist()


def steps_of(items):
    return [ids_of(item) for item in items]


def all_ids(items):
    return [i for item in items for i in ids_of(item)]


def plain(value):
    """Nested Python values, for comparing."""
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic | torch.Tensor) else value


def drain(loader):
    """Read all of a DataLoader. After an error its workers are ended, as the garbage collector would take seconds."""
    iterator = iter(loader)
    try:
        return list(iterator)
    finally:
        iterator._shutdown_workers()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, script, *arguments, check=True, cwd=None):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", "--local-addr=127.0.0.1", str(script), *map(str, arguments)]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, **variables}, cwd=cwd, timeout=280
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done
