import bz2
import gzip
import pickle
import zlib

import numpy as np
import pytest
from support import numbered
from torch.utils.data import DataLoader

import torchrec_io as rio
from torchrec_io.formats.text import scanning
from torchrec_io.storage import index


@pytest.fixture
def lines(tmp_path):
    def read(content, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.txt"
        path.write_bytes(content)
        return [record["text"] for record in rio.TextLineDataset(path, **options)]

    return read


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("", []),
        ("\ufeff", []),
        ("\n", [""]),
        ("a\n\nb", ["a", "", "b"]),
        ("\ufeffa\r\n\r\n b \r\r\n", ["a", "", " b "]),
        ("a\rb\x0b\x0c\x85\u2028\0c\nПривет 世界\n", ["a\rb\x0b\x0c\x85\u2028\0c", "Привет 世界"]),
    ],
)
def test_only_lf_ends_a_line(lines, pack, content, wanted):
    assert lines(pack(content.encode())) == wanted
    assert lines(pack(content.encode()), encoding=None) == [line.encode() for line in wanted]


def test_text_that_starts_like_zlib_is_text(lines):
    for start in ("x^", "80", "8O", "HK", "Hj", "XG", "hC", "(S"):
        for rest in ("", "\n", "2 + y^2\n", " words and more words\n" * 100):
            assert lines((start + rest).encode()) == (start + rest).splitlines()


@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress])
def test_a_cut_stream_raises(lines, pack):
    with pytest.raises(rio.CorruptRecordError, match="cut short"):
        lines(pack(b"".join(b"line %d\n" % i for i in range(5000)))[:-20])


def test_skip_and_comment_apply_in_each_file(tmp_path):
    (tmp_path / "b.txt").write_text("title\n// c\n3")
    (tmp_path / "a.txt").write_text("title\n1\n// a\n// b\n/\n2 // kept\n//")
    (tmp_path / "c.txt").write_text("")
    ds = rio.TextLineDataset(tmp_path, skip=1, comment="//")
    assert [record["text"] for record in pickle.loads(pickle.dumps(ds))] == ["1", "/", "2 // kept", "3"]
    assert len(ds) == 4 and ds.source.place(2).line == 6


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gb18030", "shift_jis"])
def test_encodings(lines, encoding, monkeypatch):
    monkeypatch.setattr(scanning, "CHUNK", 5)
    assert lines("上\r\n#\n\n表 b".encode(encoding), encoding=encoding, comment="#") == ["上", "", "表 b"]


def test_files_may_differ_in_byte_order(tmp_path):
    for order in ("be", "le"):
        (tmp_path / order).write_bytes(f"\ufeff{order}\n".encode(f"utf-16-{order}"))
    assert next(iter(rio.TextLineDataset(tmp_path, encoding="utf-16").batch(2))) == {"text": ["be", "le"]}


def test_undecodable_text_names_file_and_line(lines):
    content = b"caf\xe9\n# \xff\nok\ncaf\xe9\n"
    with pytest.raises(rio.RecordError, match=r"0\.txt, record 1, line 4.*encoding="):
        lines(content, skip=1, comment="#")
    assert lines(content, skip=2, encoding="cp1252") == ["ok", "café"]
    assert lines(b"\xff\xfe\n", encoding=None) == [b"\xff\xfe"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a\n".encode("utf-16"), "encoding='utf-16'"),
        (b"a\rb\r", "CR alone"),
        (bz2.compress(b"a\n"), "bzip2"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_other_files_are_named(lines, content, cause):
    with pytest.raises(rio.CorruptRecordError, match=cause):
        lines(content)


def test_an_endless_line_is_refused(lines, monkeypatch):
    monkeypatch.setattr(scanning, "MAX_RECORD", 1 << 20)
    with pytest.raises(rio.CorruptRecordError, match=r"line 2.*limit of 1 MiB"):
        lines(gzip.compress(b"a\n" + b"b" * (4 << 20)))


@pytest.mark.parametrize("files", [1, None, [1.5], [b"a.txt"]])
def test_paths_must_be_paths(files):
    with pytest.raises(TypeError):
        rio.TextLineDataset(files)


def test_two_iterators_are_independent(tmp_path):
    (tmp_path / "a").write_text("1\n2\n3\n")
    ds = rio.TextLineDataset(tmp_path / "a")
    a, b = iter(ds), iter(ds)
    assert [next(which)["text"] for which in (a, a, b, a, b)] == ["1", "2", "1", "3", "2"]


def test_a_large_index_goes_through_a_file(lines, monkeypatch):
    monkeypatch.setattr(scanning, "CHUNK", 100)
    monkeypatch.setattr(scanning, "_OFFSETS_IN_MEMORY", 64)
    assert lines(b"".join(b"%d\n" % i for i in range(1000))) == list(map(str, range(1000)))


@pytest.mark.parametrize("make", [rio.TextLineDataset, rio.CsvDataset, lambda path: rio.LibSVMDataset(path, 1)])
def test_a_preview_reads_only_the_start(tmp_path, monkeypatch, make):
    monkeypatch.setattr(index, "_QUICK_BYTES", 0)
    first = b"x\n" if make is rio.CsvDataset else b""
    (tmp_path / "a").write_bytes(first + b"7\n8\n" * 300_000 + b"\xff,\n")
    ds = make(tmp_path / "a")
    assert [int(next(iter(record.values()))) for record in ds.head(3)] == [7, 8, 7]
    with pytest.raises(rio.RecordError, match=f"line {600_001 + bool(first)}"):
        len(ds)


def test_a_resumed_shuffle_goes_on(tmp_path):
    (tmp_path / "a").write_text("".join(f"{i}\n" for i in range(50)))
    ds, again = (rio.TextLineDataset(tmp_path / "a").shuffle().batch(8) for _ in range(2))
    batches = iter(ds)
    first = next(batches)
    again.load_state_dict(ds.state_dict())
    rest = list(batches)
    assert list(again) == rest
    assert sorted(int(text) for batch in [first, *rest] for text in batch["text"]) == list(range(50))


def test_zip_with_records_cut_differently_stays_aligned(tmp_path):
    """On 3 ranks with 2 workers each."""
    (tmp_path / "text").mkdir()
    for file, ids in enumerate(np.split(np.arange(101), [3, 3, 70])):
        pack = gzip.compress if file == 2 else bytes
        (tmp_path / "text" / str(file)).write_bytes(pack("".join(f"line {i}\n" for i in ids).encode()))
    ds = rio.zip(numbered(tmp_path / "records", [40, 61]), rio.TextLineDataset(tmp_path / "text")).shuffle().batch(4)
    ranks = [list(DataLoader(ds.shard(rank, 3), batch_size=None, num_workers=2)) for rank in range(3)]
    pairs = [pair for batches in ranks for batch in batches for pair in zip(batch["id"].tolist(), batch["text"])]
    assert sorted(pairs) == [(i, f"line {i}") for i in range(101)]
    assert len({len(batches) for batches in ranks}) == 1
