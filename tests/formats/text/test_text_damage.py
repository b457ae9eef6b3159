"""`skip_damaged` in the text formats."""

import gzip
import re

import numpy as np
import pytest
from support import plain

import torchrec_io as rio
from torchrec_io import Feature
from torchrec_io.formats.text import csv_header, scanning

GIVEN = {"n": Feature("int8"), "s": Feature("str")}
FORMATS = {
    "lines": (rio.TextLineDataset, b"", b"line %d", [b"caf\xe9", b"\xff"]),
    "csv": (rio.CsvDataset, b"n,s\n", b'%d,"a,b"', [b"1", b"1,2,3", b"x,\xff", b'1,"a"b', b",", b'1,"open']),
    "given": (lambda files, **k: rio.CsvDataset(files, GIVEN, **k), b"n,s\n", b"%d,a", [b"x,a", b"300,a", b"1,", b"1"]),
    "libsvm": (lambda files, **k: rio.LibSVMDataset(files, 9, **k), b"", b"%d 3:1", [b"0.5 2:x", b"1 2", b"x 99:1"]),
}


@pytest.mark.parametrize("chunk", [16, 1 << 20])
@pytest.mark.parametrize("name", FORMATS)
def test_damaged_files_read_like_those_without_the_damage(tmp_path, monkeypatch, name, chunk):
    monkeypatch.setattr(scanning, "CHUNK", chunk)
    monkeypatch.setattr(csv_header, "SAMPLE", 20)
    read, header, good, bad = FORMATS[name]
    lines = [good % i for i in range(40)]
    (tmp_path / "clean").write_bytes(header + b"\n".join(lines))
    for at, line in zip(np.linspace(40, 9, 2 * len(bad), dtype=int), bad[::-1] * 2):
        lines.insert(at, line)
    (tmp_path / "damaged").write_bytes(header + b"\n".join(lines))
    ds, clean = read(tmp_path / "damaged", skip_damaged=2 * len(bad)), read(tmp_path / "clean")
    with pytest.warns(UserWarning, match=f"left out {2 * len(bad)} damaged"):
        assert ds.features == clean.features and plain(list(ds)) == plain(list(clean))
    named = [int(re.search(r"line (\d+)", message)[1]) for message in ds.damaged]
    assert named == [number for number, line in enumerate(lines, 1 + bool(header)) if line in bad]
    assert len({len(list(ds.shuffle().batch(4).shard(rank, 3))) for rank in range(3)}) == 1
    assert clean.damaged == []
    with pytest.raises(rio.RecordError, match=f"line .*more damage than skip_damaged={2 * len(bad) - 1} allows"):
        len(read(tmp_path / "damaged", skip_damaged=2 * len(bad) - 1))


def test_the_cap_is_for_all_files_together(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(gzip.compress(b"\xff\none\n"))
    with pytest.raises(rio.CorruptRecordError, match=r"b, record 0, line 1.*skip_damaged=1"):
        len(rio.TextLineDataset(tmp_path, skip_damaged=1))
    with pytest.warns(UserWarning, match="left out 2"):
        assert list(rio.TextLineDataset(tmp_path, skip_damaged=2)) == [{"text": "one"}] * 2


def test_damage_after_a_line_of_utf_16(tmp_path):
    (tmp_path / "a").write_bytes("один\n\ud800\nдва\n".encode("utf-16", "surrogatepass") + b"x")
    with pytest.warns(UserWarning, match="left out 2.*line 2"):
        found = list(rio.TextLineDataset(tmp_path, encoding="utf-16", skip_damaged=2))
    assert found == [{"text": "один"}, {"text": "два"}]


@pytest.mark.filterwarnings("ignore:left out")
def test_a_state_knows_which_records_were_left_out(tmp_path):
    (tmp_path / "a").write_text("a,b\nx,1\n1,x\n1,1\n")
    by_a, by_b = (rio.CsvDataset(tmp_path, {name: Feature("int8")}, skip_damaged=1) for name in "ab")
    assert len(by_a) == len(by_b) and by_a.source.fingerprint != by_b.source.fingerprint


def test_fingerprints_of_intact_files_are_fixed(tmp_path):
    (tmp_path / "a").write_text("n,s\n1,a\n2,b\n")
    assert {rio.CsvDataset(tmp_path, skip_damaged=n).source.fingerprint for n in (0, 1)} == {"6063dae4f35b10e7"}


def test_sequence_records(tmp_path):
    path = rio.create_sequence_records([np.full((2, 3), i) for i in range(3)], tmp_path / "a.records")
    with open(path, "r+b") as file:
        file.seek(20)
        file.write(b"\xff")
    ds = rio.SequenceRecordDataset(path, skip_damaged=1)
    with pytest.warns(UserWarning, match="left out 1"):
        assert [record["tensor"][0, 0] for record in ds] == [1, 2]
    assert len(ds.damaged) == 1 and "record 0" in ds.damaged[0]
