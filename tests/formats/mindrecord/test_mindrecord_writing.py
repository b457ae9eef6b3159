import gc
import os
import shutil

import numpy as np
import pytest
import torch
from mindrecord_support import SCHEMA, plain, read, rows, small_writer, write

from torchrec_io import MindRecordDataset, RecordError, SchemaError
from torchrec_io.formats.mindrecord import output
from torchrec_io.formats.mindrecord.source import MindRecordSource
from torchrec_io.mindrecord import FileReader, FileWriter


def header(path):
    return MindRecordSource.open(path).shards[0].header


@pytest.mark.parametrize(
    ("shards", "suffixes"), [(1, [""]), (4, "0123"), (10, "0123456789"), (11, [f"{n:02}" for n in range(11)])]
)
@pytest.mark.parametrize("count", [0, 3, 25])
def test_shards_and_their_names(shards, suffixes, count, tmp_path):
    paths = write(tmp_path / "x", rows(count), shards)
    assert sorted(os.listdir(tmp_path)) == sorted(f"x{suffix}{end}" for suffix in suffixes for end in ("", ".db"))
    assert read(paths[-1]) == plain(rows(count))


def test_a_row_a_call_fills_shards_evenly(tmp_path):
    with small_writer(tmp_path / "x", 4) as writer:
        for row in rows(10):
            writer.write_raw_data([row], parallel_writer=True)
            writer.write_raw_data([])
    assert [FileReader([path]).len() for path in writer.paths] == [3, 3, 2, 2]
    assert read(writer.paths[0]) == plain(rows(10))


@pytest.mark.parametrize(
    ("spec", "given", "expected"),
    [
        ({"type": "float32"}, 3, 3.0),
        ({"type": "float32"}, 0.1, 0.1),
        ({"type": "float64"}, np.float32(1e-9), float(np.float32(1e-9))),
        ({"type": "int32"}, True, 1),
        ({"type": "int64"}, np.uint8(3), 3),
        ({"type": "int64"}, torch.tensor(3), 3),
        ({"type": "int64"}, -(2**63), -(2**63)),
        ({"type": "string"}, np.str_("a\0b"), "a\0b"),
        ({"type": "bytes"}, bytearray(b"ab"), b"ab"),
        ({"type": "bytes"}, b"", b""),
        ({"type": "float32", "shape": [-1]}, [], np.zeros(0, "float32")),
        ({"type": "int32", "shape": [-1]}, [], np.zeros(0, "int32")),
        ({"type": "int32", "shape": [-1]}, np.array([[1], [2]]), np.array([1, 2], "int32")),
        ({"type": "int64", "shape": [1, -1]}, [1, 2], np.array([[1, 2]])),
        ({"type": "int64", "shape": [2, 2]}, np.arange(4, dtype=">i2").reshape(2, 2).T, np.array([[0, 2], [1, 3]])),
        ({"type": "float32", "shape": [2]}, torch.ones(2, requires_grad=True), np.ones(2, "float32")),
    ],
)
def test_harmless_differences_are_accepted(spec, given, expected, tmp_path):
    (row,) = FileReader(write(tmp_path / "x", [{"id": given, "extra": 1}], 1, {"id": spec})).get_next()
    assert list(row) == ["id"] and type(row["id"]) is type(expected)
    np.testing.assert_array_equal(row["id"], expected, strict=True)


@pytest.mark.parametrize(
    ("spec", "good", "bad"),
    [
        ({"type": "int32"}, 1, [2**31, 1.5, "1", None, [1], float("nan"), np.ones(1)]),
        ({"type": "int64"}, 1, [2**63, np.uint64(2**63), 2.0**63]),
        ({"type": "float32"}, 1.0, [1e39, "1", None, 1j, np.ma.masked]),
        ({"type": "float64"}, 1.0, [2**53 + 1, 10**400]),
        ({"type": "string"}, "", [b"a", 1, "\ud800", "x" * 40000]),
        ({"type": "bytes"}, b"", ["a", 3, np.zeros(3), bytes(32761)]),
        (
            {"type": "int32", "shape": [-1]},
            [1],
            [8, np.array(8), [2**31], [0.5], b"abcd", ["1"], [[1], []], {}, [None]],
        ),
        ({"type": "float32", "shape": [2, 3]}, np.ones(6), [np.ones((3, 2)), np.ones(5), np.full(6, 1e39)]),
        ({"type": "int64", "shape": [-1, 2]}, [1, 2], [[1], np.ones((2, 4)), np.ma.array([1, 2], mask=[0, 1])]),
    ],
)
def test_a_misfit_raises_and_its_call_writes_nothing(spec, good, bad, tmp_path):
    with small_writer(tmp_path / "x", 2, {"v": spec}) as writer:
        for row in [*({"v": value} for value in bad), {}, None]:
            with pytest.raises(SchemaError, match=r"record 1.*('v'|a page holds|a dict).*row 1 of this call"):
                writer.write_raw_data([{"v": good}, row])
        writer.write_raw_data([{"v": good}])
    assert len(read(writer.paths[0])) == 1


def test_skipping_is_counted(tmp_path):
    writer = small_writer(tmp_path / "x", skip_invalid=True)
    writer.write_raw_data(data := [{"n": 1}, *rows(2), None])
    with pytest.warns(UserWarning, match="left out 2 row"):
        writer.commit()
    assert (writer.skipped, len(data), read(tmp_path / "x")) == (2, 4, plain(rows(2)))


def test_values_may_be_reused_after_a_call(tmp_path):
    array = np.zeros(2, "float32")
    with small_writer(tmp_path / "x", 1, {"v": {"type": "float32", "shape": [2]}}) as writer:
        writer.write_raw_data([{"v": array}])
        array += 1
        writer.write_raw_data({"v": np.add(array, 1, out=array)} for _ in range(2))
    assert [row["v"][0] for row in read(tmp_path / "x")] == [0, 2, 3]


def test_the_old_type_number(tmp_path):
    schema = {name: {"type": "number"} for name in "ab"} | {"c": {"type": "number", "shape": [-1]}}
    data = [{"a": 1, "b": 1, "c": [1]}, {"a": 2, "b": 0.1, "c": [0.1]}]
    reader = FileReader(write(tmp_path / "x", data, 1, schema))
    assert [spec["type"] for spec in reader.schema().values()] == ["int64", "float64", "float64"]
    assert plain(reader.get_next()) == data


@pytest.mark.parametrize(
    "schema",
    [
        *({}, None, {"a/b": {"type": "int32"}}, {"a": "int32"}, {"a": {"type": "uint8"}}),
        *({"a": {"type": "bytes", "shape": [2]}}, {"a": {"type": "int32", "size": 2}}),
        *({"a": {"type": "int32", "shape": shape}} for shape in ([], [0], [-1, -1], [-2], 3, [1.5])),
    ],
)
def test_bad_schemas(schema, tmp_path):
    with pytest.raises(SchemaError), FileWriter(tmp_path / "x") as writer:
        writer.add_schema(schema)
    assert not os.listdir(tmp_path)


def test_index_fields(tmp_path):
    schema = {name: {"type": "float32"} for name in ("1st", "INC", "f", "F", "g")} | {"b": {"type": "bytes"}}
    row = dict.fromkeys(schema, 1.0) | {"b": b"", "g": float("nan")}
    assert header(write(tmp_path / "default", [row], 1, schema)).index_fields == ("F",)
    with small_writer(tmp_path / "x", 1, schema) as writer:
        for bad in (["nope"], ["b"], ["1st"], ["INC"], ["f", "F"], [3]):
            with pytest.raises(SchemaError, match="cannot be an index field"):
                writer.add_index(bad)
        writer.add_index(["g", "f"])
        with pytest.raises(SchemaError, match="an index field cannot hold"):
            writer.write_raw_data([row])
    assert header(tmp_path / "x").index_fields == ("g", "f")


def test_misuse(tmp_path):
    for arguments in [("x", 0), ("x", 1001), ("a:b", 1), ("x ", 1), ("x", "2"), ("x", 1, "yes")]:
        with pytest.raises((ValueError, TypeError)):
            FileWriter(f"{tmp_path}/{arguments[0]}", *arguments[1:])
    with pytest.raises(FileNotFoundError):
        FileWriter.open_for_append(tmp_path / "x")
    writer = FileWriter(file_name=tmp_path / "x")
    with pytest.raises(ValueError, match="add_schema first"):
        writer.write_raw_data(rows(1))
    for method, size in [(writer.set_page_size, 100), (writer.set_header_size, 16386), (writer.set_page_size, 1 << 29)]:
        with pytest.raises(ValueError, match="multiple of 4 from"):
            method(size)
    writer.add_schema(content=SCHEMA, desc="é")
    with pytest.raises(TypeError, match="list of rows"):
        writer.write_raw_data(rows(1)[0])
    writer.write_raw_data(rows(1))
    with pytest.raises(ValueError, match="before the first"):
        writer.set_page_size(1 << 20)
    writer.commit()
    writer.commit()
    with pytest.raises(ValueError, match="has committed"):
        writer.write_raw_data(rows(1))
    with pytest.raises(FileExistsError):
        FileWriter(tmp_path / "x")
    assert header(tmp_path / "x").desc == "é"


def test_a_forgotten_commit_warns_and_leaves_nothing(tmp_path):
    with pytest.warns(RuntimeWarning, match="never committed"):
        small_writer(tmp_path / "x").write_raw_data(rows(1))
        gc.collect()
    assert not os.listdir(tmp_path)


def test_overwriting_removes_the_shards_that_are_left_over(tmp_path):
    write(tmp_path / "x", rows(8), 4)
    write(tmp_path / "x", rows(3, 50), 2, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["x0", "x0.db", "x1", "x1.db"]
    assert read(tmp_path / "x0") == plain(rows(3, 50)) and not any(map(os.path.islink, tmp_path.iterdir()))


def test_the_header_grows(tmp_path):
    data = [row | {"data": bytes([row["n"]]) * 20000} for row in rows(250)]
    paths = write(tmp_path / "x", data, 2)
    assert header(paths[0]).header_size > 1 << 14 and read(paths[0]) == plain(data)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_shard_with_too_many_pages_can_still_be_committed(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(output, "MAX_HEADER", 1 << 14)
    with small_writer(tmp_path / "x", shards) as writer, pytest.raises(RecordError, match="as many pages"):
        for row in rows(99):
            writer.write_raw_data([row | {"data": bytes(20000)}])
    assert 10 < len(read(writer.paths[0])) == writer.num_records


def test_pages_grow_unless_their_size_was_set(tmp_path):
    write(tmp_path / "x", rows(2000), 2)
    large = rows(1, 2000)[0] | {"data": bytes(100_000)}
    with FileWriter.open_for_append(tmp_path / "x0") as writer:
        writer.write_to_shard(1, [large])
    assert read(tmp_path / "x0") == plain([*rows(2000), large]) and header(tmp_path / "x0").page_size == 1 << 17


def test_appending_through_any_shard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = write("x", rows(5), 4)
    os.chmod(paths[0], 0o600)
    for turn, path in enumerate([*paths, "x2"], 1):
        writer = FileWriter.open_for_append(path)
        writer.write_raw_data(rows(5, 5 * turn))
        assert len(read("x0")) == 5 * turn
        writer.commit()
    assert read("x0") == plain(rows(30))
    assert [FileReader([path]).len() for path in paths] == [8, 8, 7, 7]
    assert len(header("x0").groups) == 1 and len(os.listdir()) == 8 and os.stat("x0").st_mode & 0o777 == 0o600
    assert len(list(FileReader("x0").find("n", 29))) == 1


def test_of_two_appends_at_once_the_later_is_refused(tmp_path):
    write(tmp_path / "x", rows(1))
    first, second = (FileWriter.open_for_append(tmp_path / "x") for _ in range(2))
    first.write_raw_data(rows(1, 1))
    second.write_raw_data(rows(1, 2))
    first.commit()
    with pytest.raises(RecordError, match="another writer"):
        second.commit()
    assert read(tmp_path / "x") == plain(rows(2))


@pytest.mark.parametrize("name", ["public/v2_int_arrays", "multi_page_raw", "no_rows_shards_4", "blob_only"])
def test_appending_to_reference_sets(name, shared, tmp_path):
    for path in (shared / "mindrecord" / name).iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    path = str(min(tmp_path.glob("*.db")))[:-3]
    old = list(FileReader(path).get_next())
    with FileWriter.open_for_append(path) as writer:
        writer.write_raw_data(old)
    assert read(path) == plain(old * 2)
    assert MindRecordDataset(tmp_path).num_records == 2 * len(old)
