"""Fuzzes the framing, Example and TensorProto parsers: `NUMBA_BOUNDSCHECK=1 python fuzz_tfrecord.py --seconds 600`."""

import argparse
import collections
import io
import itertools
import random
import resource
import signal
import struct
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2]))

from support import example, field, floats, framed, ints, masked, strings

from torchrec_io import Feature, RecordError
from torchrec_io._native.memory import with_slack
from torchrec_io.columns.blobs import Blobs
from torchrec_io.columns.codecs import protos, tensor_proto
from torchrec_io.columns.column import to_records
from torchrec_io.errors import RowError
from torchrec_io.formats.tfrecord import framing
from torchrec_io.formats.tfrecord.decode import Decoder
from torchrec_io.formats.tfrecord.infer import Summarizer, infer, merge


def leaves(value):
    if isinstance(value, list):
        return [leaf for part in value for leaf in leaves(part)]
    return [value] if isinstance(value, bytes) else np.ravel(value).tolist()


def own_values(record):
    found = {k: leaves(v) for k, v in record.items() if not k.endswith("_present") and record.get(f"{k}_present", True)}
    return {key: values for key, values in sorted(found.items()) if values}


def library_values(payload):
    parsed = protos.parse("SequenceExample", payload)
    steps = {key: [feature] for key, feature in parsed.context.feature.items()}
    steps.update({key: list(listed.feature) for key, listed in parsed.feature_lists.feature_list.items()})
    found = {
        k: [v for f in s if f.WhichOneof("kind") for v in getattr(f, f.WhichOneof("kind")).value]
        for k, s in steps.items()
    }
    return {key: values for key, values in sorted(found.items()) if values}


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        spliced = data[rng.randrange(len(data) + 1) :][: rng.randrange(30)]
        new = rng.choice(
            [rng.randbytes(1), b"\xff" * rng.randrange(12), b"\0", b"\x0a", b"\x12", b"\x1a", b"", spliced]
        )
        data[at : at + rng.choice([len(new), len(new), 0, 1, 9999])] = new
    return bytes(data)


def random_example(rng):
    """Some parts are mutated before their sizes are written, so that damage reaches the inner parsers."""

    def some(make):
        made = make()
        return mutated(rng, made) if rng.random() < 0.06 else made

    def numbers():
        bits = rng.choice([[3, 14, 64], [3, 14, 56], [7]])
        return ints(*(rng.getrandbits(rng.choice(bits)) for _ in range(rng.choice([0, 1, 3, 40, 90]))))

    def frames():
        width = rng.randrange(14, 40)
        return [some(lambda: floats(*rng.sample(range(99), width))) for _ in range(rng.randrange(4))]

    features = {
        "i": some(numbers),
        "float_values": some(lambda: floats(*[0.5] * rng.randrange(4))),
        "b": some(lambda: strings(*(rng.randbytes(rng.randrange(150)) for _ in range(rng.randrange(3))))),
        "steps": [some(numbers) for _ in range(rng.randrange(4))],
        "frames": frames(),
        "unpacked": some(lambda: field(3, b"\x08\x01" * rng.randrange(3))),
    }
    return some(lambda: example(**dict(rng.sample(list(features.items()), rng.randint(1, 5)))))


def as_blobs(payloads):
    blobs = Blobs.of(payloads)
    return Blobs(with_slack(blobs.buffer.data), blobs.starts, blobs.stops)


def fuzz_examples(rng):
    payloads = [random_example(rng) for _ in range(rng.randint(1, 3))]
    summarizer = Summarizer("fuzz", None)
    summarizer.add(as_blobs(payloads), 0, np.arange(len(payloads)))
    features = {name: infer(name, seen, len(payloads)) for name, seen in merge([summarizer.summary()]).items()}
    if features and not any("@" in name for name in features):
        for payload, record in zip(payloads, to_records(Decoder(features, list(features))(as_blobs(payloads)))):
            assert repr(own_values(record)) == repr(library_values(payload)), payload


def fuzz_given_features(rng):
    shape = tuple(rng.randrange(4) for _ in range(rng.randrange(3)))
    tensor = tensor_proto.header("int16", shape) + np.ones(shape, np.int16).tobytes()
    payloads = [random_example(rng) + example(t=strings(mutated(rng, tensor) if rng.random() < 0.7 else tensor))]
    given = rng.choice([(), (None,), (None, None), (2, None), (None, 2), (3,)])
    dtype, name = rng.choice(["int64", "float32", "bytes", "int16", "str"]), rng.choice(["i", "steps", "b", "t"])
    encoding = rng.choice(["tensor", "tensor", "raw", "zlib"]) if name in "bt" and dtype == "int16" else None
    features = {name: Feature(dtype, given, encoding=encoding, optional=rng.random() < 0.5)}
    if rng.random() < 0.1:
        features = {"t": Feature("uint8", (len(tensor),), encoding="raw")}
    elif rng.random() < 0.3:
        features = {"t": Feature("int16", (None,) * len(shape), encoding="tensor")}
    assert len(to_records(Decoder(features, list(features))(as_blobs(payloads)))) == 1


def fuzz_framing(rng):
    payloads = [rng.randbytes(rng.choice([0, 5, 60, 1500])) for _ in range(rng.randint(1, 6))]
    lie = struct.pack("<Q", rng.getrandbits(rng.choice([8, 31, 64])))
    data = mutated(rng, framed(payloads) + (lie + masked(lie)) * (rng.random() < 0.2) + framed(payloads[:1]))
    covered = 0
    for found in framing.scan(io.BytesIO(data), "fuzz", True, chunk=rng.choice([64, 1000, 1 << 16])):
        if isinstance(found, framing.Damage):
            assert found.error.offset == covered, data
            covered += found.size
        else:
            whole = framed(found.payloads.objects().tolist())
            assert data[covered:].startswith(whole), data
            covered += len(whole)
    assert covered == len(data), data


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=1e9)
    parser.add_argument("--inputs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["framing", "example"])
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    targets = {"framing": [fuzz_framing], "example": [fuzz_examples, fuzz_given_features]}
    chosen = targets.get(options.only) or targets["framing"] + targets["example"]
    outcomes, end = collections.Counter(), time.monotonic() + options.seconds
    for number in itertools.islice(itertools.count(), options.inputs):
        if time.monotonic() > end:
            break
        signal.alarm(120 if number < 500 else 30)  # The first inputs compile the kernels.
        try:
            chosen[number % len(chosen)](random.Random(f"{options.seed} {number}"))
            outcomes["read"] += 1
        except (RowError, RecordError):
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"input {number} of seed {options.seed}")
            raise
    print(f"{outcomes.total()} inputs: {dict(outcomes)}")


if __name__ == "__main__":
    main()
