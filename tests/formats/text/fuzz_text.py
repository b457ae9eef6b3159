"""Fuzz the parsers of lines, CSV, LibSVM, numbers and Kaldi archives.

    NUMBA_BOUNDSCHECK=1 python tests/formats/text/fuzz_text.py SECONDS [SEED]

An input must be refused with a RecordError, or else be read as Python's own `csv`, `float` and `split` read it.
"""

import collections
import csv
import faulthandler
import io
import itertools
import math
import os
import random
import re
import resource
import shutil
import struct
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

from torchrec_io._native.memory import with_slack
from torchrec_io.columns.blobs import Blobs
from torchrec_io.columns.column import to_records
from torchrec_io.errors import RecordError
from torchrec_io.features import Feature
from torchrec_io.formats.kaldi.ark import read_archive
from torchrec_io.formats.text import csv_header, numbers, scanning
from torchrec_io.formats.text.csv import CsvSource
from torchrec_io.formats.text.libsvm import LibSVMSource
from torchrec_io.formats.text.lines import TextLineSource
from torchrec_io.storage.paths import find_files

MEMORY = 2 << 30
BOM = b"\xef\xbb\xbf"
PIECES = [
    *(bytes([byte]) for byte in b'\n\n\r\t  ,,;::#""-+.e09[]\0\xff'),
    *(b"\r\n", b"qid:", b"nan", b"-inf", b"NA", b"true", b"9" * 19, b"0" * 40, b"1e400", BOM, "é".encode()),
    *(b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f"),
]
NUMBER = re.compile(rb"[ \t]*[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)[ \t]*", re.IGNORECASE)


def number(rng):
    digits = "".join(rng.choices("0123456789", k=rng.choice([1, 2, 7, 8, 9, 14, 15, 16, 17, 18, 19, 20, 30])))
    cut, bits = rng.randrange(len(digits) + 1), struct.unpack("d", rng.randbytes(8))[0]
    edge = rng.choice([1 << 53, 1 << 63, 1 << 64]) + rng.randint(-3, 3)
    forms = [digits, f"{digits[:cut]}.{digits[cut:]}", f"{digits}e{rng.randint(-340, 320)}", f"{edge}", f"{edge}.0"]
    return rng.choice(["", "", "-", "+"]) + rng.choice([*forms, repr(abs(bits)), f"{rng.random():.18e}", digits[:2]])


def mutated(rng, text):
    data = bytearray(text)
    for _ in range(rng.choice([0, 1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 0, 1, 1, 4, 30])] = rng.choice([*PIECES, b"", b"", rng.randbytes(1)])
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.1 else data)


def records(source, rng):
    """Read in a random order, and put back in the files' order."""
    order = np.array(rng.sample(range(len(source)), len(source)), np.int64)
    try:
        found = to_records(source.read(order)) if source.features and len(order) else []
    except RecordError as error:
        assert not isinstance(source, CsvSource), f"refused after it was opened: {error}"
        raise
    return [found[i] for i in order.argsort()]


def physical_lines(data):
    return [line.rstrip(b"\r\n") for line in io.BytesIO(data.removeprefix(BOM))]


def check_numbers(rng, path):
    texts = [mutated(rng, number(rng).encode()) for _ in range(50)]
    fields = Blobs.of(texts)
    parsed = numbers.parse_numbers(Blobs(with_slack(fields.buffer), fields.starts, fields.stops))
    for text, kind, integer, value in zip(texts, *(part.tolist() for part in parsed[1:])):
        assert bool(kind & (numbers.INTEGER | numbers.FLOAT)) == bool(NUMBER.fullmatch(text)), text
        if NUMBER.fullmatch(text):
            assert repr(value) == repr(float(text)), text
        is_integer = re.fullmatch(rb"[ \t]*[-+]?\d+[ \t]*", text) and -(1 << 63) <= int(text) < 1 << 63
        assert bool(kind & numbers.INTEGER) == bool(is_integer) and (not is_integer or integer == int(text)), text


def check_lines(rng, path):
    data = mutated(rng, b"".join(rng.choices([b"word ", b"\n", b"\r\n", b"#", b"x" * 40, "ü".encode()], k=30)))
    path.write_bytes(data)
    skip, comment, encoding = rng.randrange(3), rng.choice([None, "#", "#w"]), rng.choice([None, "utf-8"])
    found = [record["text"] for record in records(TextLineSource(path, skip, comment, encoding=encoding), rng)]
    lines = [line for line in physical_lines(data)[skip:] if not (comment and line.startswith(comment.encode()))]
    assert found == [line.decode() if encoding else line for line in lines]


def check_csv(rng, path):
    out, width, delimiter = io.StringIO(), rng.randint(2, 5), rng.choice(",;\t")
    words = ["", "a", 'q"q', "x,y;z", "two\nlines", "long " * 12, "ß"]
    makers = rng.choices([number, lambda rng: rng.choice(words), lambda rng: rng.randrange(99)], k=width)
    rows = [list("abcde"[:width]), *([make(rng) for make in makers] for _ in range(rng.randrange(8)))]
    csv.writer(out, delimiter=delimiter, lineterminator=rng.choice(["\n", "\r\n"])).writerows(rows)
    data = mutated(rng, out.getvalue().encode())
    path.write_bytes(data)
    if rng.random() < 0.4:
        options = {"skip": rng.randrange(2), "quote": rng.choice(["auto", None]), "na_value": rng.choice(["a", ()])}
        options["skip_damaged"] = rng.choice([0, 9])
        features = rng.choice([None, ["b"], {"a": Feature(rng.choice(["int8", "uint64", "float16"]), default=1)}])
        options |= {"delimiter": rng.choice([None, None, " "]), "float_dtype": rng.choice(["float16", "float64"])}
        records(CsvSource(path, features, header=rng.choice([None, True, False]), **options), rng)
        return
    features = dict.fromkeys("abcde"[:width], Feature("bytes", default=b""))
    options = {"header": list(features), "delimiter": delimiter, "empty_rows": "keep", "trim": False}
    found = records(CsvSource(path, features, **options), rng)
    if not re.search(rb'(^|[\r\n\xbf]) | "|" |[,;\t] +[,;\t\r\n]', data):  # Where we are more lenient.
        text = io.StringIO(data.removeprefix(BOM).decode("latin-1"), newline="")
        wanted = [row for row in csv.reader(text, delimiter=delimiter) if len(row) == width or any(row)]
        assert [[value.decode("latin-1") for value in record.values()] for record in found] == wanted


def check_libsvm(rng, path):
    def line():
        pairs = [f"{rng.randrange(30)}:{number(rng)}" for _ in range(rng.randrange(6))]
        label = rng.choice(["1", "-1", "0.5", "2,3" if multilabel else "2"])
        return " ".join([label, *["qid:7"] * rng.randrange(2), *pairs, *["# a:b, c"] * rng.randrange(2)])

    multilabel, dense = rng.random() < 0.3, rng.random() < 0.3
    data = mutated(rng, "\n".join(line() for _ in range(rng.randrange(6))).encode())
    path.write_bytes(data)
    options = {"dense": dense, "multilabel": multilabel}
    if rng.random() < 0.2:
        options["skip_damaged"] = rng.choice([0, 9])
        dtype = rng.choice(["int8", "uint64", "int64", "float16", "bool"])
        records(LibSVMSource(path, 40, dtype, zero_based=rng.random() < 0.5, **options), rng)
        return
    found = records(LibSVMSource(path, 40 if dense else None, "float64", "float64", **options), rng)
    lines = [words for line in physical_lines(data) if (words := line.partition(b"#")[0].split())]
    assert len(found) == len(lines)
    for record, words in zip(found, lines) if b"true" not in data else ():
        labels = [] if b":" in words[0] else list(map(float, words.pop(0).split(b",")))
        np.testing.assert_array_equal(np.ravel(record["label"]), labels)
        if words and words[0].startswith(b"qid:"):
            assert float(record["qid"]) == float(words.pop(0)[4:])
        terms = collections.defaultdict(list)
        for index, value in (word.split(b":") for word in words):
            terms[int(index)].append(float(value))
        indices = sorted(terms)
        assert not np.delete(record["values"], indices).any() if dense else record["indices"].tolist() == indices
        for index, value in zip(indices, record["values"][indices] if dense else record["values"]):
            total, scale = sum(terms[index]), max(map(abs, terms[index])) * (len(terms[index]) > 1)
            assert value == total or not math.isfinite(total) or abs(value - total) <= 1e-12 * scale


def check_ark(rng, path):
    rows, columns = rng.randrange(4), rng.randrange(1, 4)
    shape, packed = struct.pack("<bibi", 4, rows, 4, columns), struct.pack("<ffii", 0, 1, rows, columns)
    entries = [
        b"[\n" + b"\n".join(" ".join(number(rng) for _ in range(columns)).encode() for _ in range(rows)) + b" ]\n",
        b"1 2 3\n",
        b"\0BFM " + shape + rng.randbytes(4 * rows * columns),
        b"\0BDV " + shape[:5] + rng.randbytes(8 * rows),
        b"\0B" + shape[:5] + b"\4\1\0\0\0" * rows,
        b"\0BCM " + packed + rng.randbytes(columns * (8 + rows)),
        b"\0BCM2 " + packed + rng.randbytes(2 * rows * columns),
        b"\0BCM3 " + packed + rng.randbytes(rows * columns),
    ]
    path.write_bytes(mutated(rng, b"".join(b"u%d %s" % pair for pair in enumerate(rng.choices(entries, k=3)))))
    assert all(entry.key and entry.matrix.ndim == 2 for entry in read_archive(find_files(path)[0]))


CHECKS = [check_libsvm, check_libsvm, check_libsvm, check_csv, check_csv, check_lines, check_numbers, check_ark]


def fuzz(folder, seed, inputs=None, seconds=None, watch=lambda: None):
    rng, counts = random.Random(seed), collections.Counter()
    deadline = time.monotonic() + (seconds or math.inf)
    for count in itertools.count() if inputs is None else range(inputs):
        if time.monotonic() > deadline:
            break
        if count % 1000 == 0:
            shutil.rmtree(folder / "cache", ignore_errors=True)
        watch()
        check, path = rng.choice(CHECKS), folder / f"input-{count}"
        with (
            mock.patch.dict(os.environ, TORCHREC_IO_CACHE=str(folder / "cache")),
            mock.patch.object(scanning, "CHUNK", rng.choice([1, 7, 50, 1 << 20])),
            mock.patch.object(csv_header, "SAMPLE", 20),
            warnings.catch_warnings(action="ignore", category=UserWarning),
        ):
            try:
                check(rng, path)
                counts[check.__name__, "read"] += 1
            except RecordError:
                counts[check.__name__, "refused"] += 1
        path.unlink(missing_ok=True)
    return counts


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    work, chosen = Path(tempfile.mkdtemp(prefix="fuzz_text")), int(sys.argv[2] if sys.argv[2:] else time.time())
    print(f"Seed {chosen}; an input that fails is left in {work}")
    tally = fuzz(work, chosen, None, float(sys.argv[1]), lambda: faulthandler.dump_traceback_later(60, exit=True))
    shutil.rmtree(work)
    print(f"{tally.total()} inputs:", ", ".join(f"{n} {name[6:]} {end}" for (name, end), n in sorted(tally.items())))
