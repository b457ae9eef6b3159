"""Every legal wire form, against the protobuf library."""

import os
import struct
import subprocess
import sys

import numpy as np
import pytest
from fuzz_tfrecord import library_values, own_values
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, entry, example, field, floats, ints, plain, strings, varint, write_payloads

import torchrec_io as rio

UNKNOWN = b"\x28\x05"


def with_x(feature):
    return field(1, entry("x", feature))


CASES = {
    "unpacked": (with_x(field(3, b"\x08\x01\x08\x02")), [1, 2]),
    "unpacked floats": (with_x(field(2, b"\x0d" + struct.pack("<f", 1.5))), [1.5]),
    "chunks": (with_x(field(3, field(1, b"\x01"), field(1, b"\x02"))), [1, 2]),
    "packed then unpacked": (with_x(field(3, field(1, b"\x01"), b"\x08\x02")), [1, 2]),
    "unpacked then packed": (with_x(field(3, b"\x08\x01", field(1, b"\x02"))), [1, 2]),
    "kind twice": (with_x(ints(1) + ints(2)), [1, 2]),
    "two kinds": (with_x(floats(1) + ints(2)), [2]),
    "value first": (field(1, field(1, field(2, ints(7)), field(1, b"x"))), [7]),
    "no value": (field(1, field(1, field(1, b"x"))), []),
    "duplicate": (field(1, entry("x", floats(1)), entry("x", ints(2, 3))), [2, 3]),
    "duplicate with no kind": (field(1, entry("x", ints(1)), entry("x", b"")), []),
    "joined": (with_x(ints(1)) + example(y=ints(5)) + with_x(ints(2)), [2]),
    "joined lists": (example(x=[ints(1), ints(2)]) + example(x=[ints(3)]), [3]),
    "unknown at the top": (UNKNOWN + with_x(ints(1)), [1]),
    "unknown in features": (field(1, UNKNOWN, entry("x", ints(1))), [1]),
    "unknown in a feature": (with_x(UNKNOWN + ints(1)), [1]),
    "unknown among bytes": (with_x(field(1, field(1, b"a"), UNKNOWN, field(1, b"b"))), [b"a", b"b"]),
    "unpacked step": (example(x=[ints(1), field(3, b"\x08\x02")]), [1, 2]),
    "extremes": (with_x(ints(-(2**63), 2**63 - 1, -1, 2**56, 2**56 - 1)), [-(2**63), 2**63 - 1, -1, 2**56, 2**56 - 1]),
    "odd varints": (
        with_x(field(3, field(1, b"\x80\x00\xff\xff\xff\xff\x0f" + b"\xff" * 9 + b"\x7f"))),
        [0, 2**32 - 1, -1],
    ),
    "overlong size": (b"\x0a\x8c\x80\x00" + entry("x", ints(1)), [1]),
}


@pytest.mark.parametrize("case", CASES)
def test_legal_forms(tmp_path, case):
    payload, expected = CASES[case]
    ds = rio.TFRecordDataset(write_payloads(tmp_path / "data", [b"", payload, payload]))
    assert [own_values(record).get("x", []) for record in ds] == [[], expected, expected]
    assert library_values(payload).get("x", []) == expected


@pytest.mark.parametrize(
    "payload",
    [
        with_x(field(3, field(1, b"\xff" * 10 + b"\x01"))),
        with_x(field(3, field(1, b"\x01\x80"))),
        with_x(field(2, field(1, b"abcde"))),
        with_x(ints(1))[:-1],
        with_x(ints(1)) + b"\0",
        field(1, field(1, field(1, b"\xff"), field(2, ints(1)))),
        b"\x0a" + varint(1 << 62),
        b"plain text",
    ],
)
def test_illegal_forms(tmp_path, payload):
    with pytest.raises(rio.RecordError, match=r"data, record 1, byte offset 16"):
        list(rio.TFRecordDataset(write_payloads(tmp_path / "data", [b"", payload])))


def test_features_that_are_not_asked_for_are_not_decoded(tmp_path):
    path = write_payloads(tmp_path / "data", [example(x=ints(1), broken=b"\x12\x03\x0a\x01a")])
    assert plain(list(rio.TFRecordDataset(path, ["x"]))) == [{"x": 1}]


INTEGERS = st.one_of(st.integers(0, 300), st.integers(-(2**63), 2**63 - 1))
VALUES = {
    "i": st.lists(INTEGERS, max_size=70).map(lambda values: ints(*values)),
    "f": st.lists(st.floats(width=32, allow_nan=False), max_size=5).map(lambda values: floats(*values)),
    "a long name, with é": st.lists(st.binary(max_size=200), max_size=3).map(lambda values: strings(*values)),
}
RECORDS = st.fixed_dictionaries(
    {"always": VALUES["i"]},
    optional={
        **{k: v | st.just(b"") for k, v in VALUES.items()},
        **{k + "s": st.lists(v, max_size=3) for k, v in VALUES.items()},
    },
)


@settings(max_examples=100)
@given(st.lists(RECORDS.flatmap(lambda record: st.permutations(list(record.items()))), min_size=1, max_size=5))
def test_random_records(tmp_path_factory, records):
    payloads = [example(**dict(record)) for record in records]
    ds = rio.TFRecordDataset(write_payloads(tmp_path_factory.mktemp("wire") / "data", payloads))
    assert [own_values(record) for record in ds] == [library_values(payload) for payload in payloads]
    assert len(list(ds.batch(2))) == (len(records) + 1) // 2


def test_payloads_of_every_size_pass_their_crc(tmp_path):
    data = np.random.default_rng(0).bytes(3 << 20)
    payloads = [data[:size] for size in (*range(0, 2200, 7), 35_615, 1 << 20, len(data))]
    assert [r["record"] for r in rio.TFRecordDataset(write_payloads(tmp_path / "data", payloads), raw=True)] == payloads


@pytest.mark.slow
def test_quick_fuzz_with_bounds_checks_and_no_crc_instruction():
    variables = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    command = [sys.executable, ROOT / "tests/formats/tfrecord/fuzz_tfrecord.py", "--inputs", "1500"]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **variables})
    assert done.returncode == 0, done.stderr[-3000:]
    assert "1500 inputs" in done.stdout


@pytest.mark.parametrize("bits", [(1, 7), (1, 16), (7, 8), (1, 56), (50, 57), (1, 64)])
def test_varints_of_every_size_and_count(tmp_path, bits):
    rng = np.random.default_rng(0)
    sizes = [rng.integers(bits[0], bits[1] + 1, count).astype(np.uint64) for count in range(200)]
    rows = [(rng.integers(0, 1 << 64, len(n), np.uint64) >> 64 - n).view(np.int64).tolist() for n in sizes]
    ds = rio.TFRecordDataset(write_payloads(tmp_path / "data", [example(x=ints(*row)) for row in rows]))
    assert [record["x"].tolist() for record in ds] == rows


def test_a_second_run_loads_kernels_without_the_compiler(tmp_path):
    code = (
        "import sys; from torchrec_io.formats.tfrecord.source import TFRecordSource as S; import numpy as np;"
        "print(S.open(sys.argv[1]).read(np.arange(1))['x'].values.tolist(), 'numba.np.arraymath' in sys.modules)"
    )
    command = [sys.executable, "-c", code, write_payloads(tmp_path / "data", [example(x=ints(7))])]
    assert [subprocess.check_output(command, text=True) for _ in range(2)][1] == "[7] False\n"
