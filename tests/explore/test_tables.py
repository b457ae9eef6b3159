"""`to_arrow` and `to_pandas`."""

import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import real_files, write_numbered

import torchrec_io as rio
from torchrec_io import Feature
from torchrec_io.sources import base

BIG = 2**62 + 1


@pytest.fixture(autouse=True, params=[2, 8192])
def block_records(request, monkeypatch):
    monkeypatch.setattr(base, "_BLOCK_RECORDS", request.param)


@pytest.fixture
def ds(tmp_path):
    """Three records. The second lacks `label`."""
    with rio.TFRecordWriter(tmp_path / "d") as writer:
        writer.write_batch([{"id": 0, "label": BIG}, {"id": 1}, {"id": 2, "label": -1}])
    return rio.TFRecordDataset(writer.paths)


def listed(value):
    if isinstance(value, list):
        return list(map(listed, value))
    return value.tolist() if hasattr(value, "tolist") else value


def cells(series):
    return [None if missing else listed(value) for value, missing in zip(series, series.isna())]


@pytest.mark.parametrize("derive", [lambda ds: ds, lambda ds: ds.map(dict), lambda ds: ds.map(dict, batched=True)])
def test_missing_values_are_null_and_integers_stay_exact(ds, derive):
    assert derive(ds).to_arrow().to_pydict() == {"id": [0, 1, 2], "label": [BIG, None, -1]}
    frame = derive(ds).to_pandas()
    assert frame.dtypes.astype(str).to_dict() == {"id": "int64", "label": "Int64"}
    assert frame["label"].tolist() == [BIG, pd.NA, -1]


KINDS = [
    ("uint8", (), [1, 255], pa.uint8()),
    ("bool", (), [True, False], pa.bool_()),
    ("float16", (), [0.5, 2.0], pa.float16()),
    ("bfloat16", (), [0.5, 2.0], pa.float32()),
    ("str", (), ["é", ""], pa.large_string()),
    ("bytes", (), [b"\xff\0", b""], pa.large_binary()),
    ("str", (None,), [["a", "b"], []], pa.large_list(pa.large_string())),
    ("int32", (2,), [[1, 2], [3, 4]], pa.list_(pa.int32(), 2)),
    ("int32", (0,), [[], []], pa.large_list(pa.int32())),
    ("int32", (None, 2), [[[1, 2]], []], pa.large_list(pa.list_(pa.int32(), 2))),
    ("int8", (None, None), [[[1], [2, 3]], [[]]], pa.large_list(pa.large_list(pa.int8()))),
    ("int8", (2, None), [[[1], [2]], [[1, 2], [3, 4]]], pa.list_(pa.large_list(pa.int8()), 2)),
    ("int8", "x_shape", [[[1], [2]], [[1, 2]]], pa.large_list(pa.large_list(pa.int8()))),
]


@pytest.mark.parametrize("optional", [False, True])
@pytest.mark.parametrize(("dtype", "shape", "values", "kind"), KINDS)
def test_every_kind_of_feature_keeps_its_values(ds, tmp_path, dtype, shape, values, kind, optional):
    values = [values[0], None if optional else values[0], values[1]]
    made = ds.map(lambda r: {"x": values[r["id"]]}, features={"x": Feature(dtype, shape, optional=optional)})
    table = made.to_arrow()
    table.validate(full=True)
    assert table.to_pydict() == {"x": values}
    assert optional or table["x"].type == kind
    pq.write_table(table, tmp_path / "t")
    assert pq.read_table(tmp_path / "t").to_pydict() == {"x": values}
    assert cells(made.to_pandas()["x"]) == values


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (lambda i: {"x": torch.tensor(i)}, {"x": [0, 1, 2]}),
        (lambda i: {"x": [None, None, 0.5][i]}, {"x": [None, None, 0.5]}),
        (lambda i: {"x": [[], None, [1]][i]}, {"x": [[], None, [1]]}),
        (lambda i: {"x": torch.ones(i, 1).bfloat16() if i else None}, {"x": [None, [[1]], [[1], [1]]]}),
        (lambda i: {"x": {"a": i}}, {"x": [{"a": 0}, {"a": 1}, {"a": 2}]}),
        (lambda i: {"x": i} if i < 2 else {"y": "a"}, {"x": [0, 1, None], "y": [None, None, "a"]}),
        (lambda i: i, {"(record)": [0, 1, 2]}),
    ],
)
def test_maps_results_need_no_schema(ds, result, expected):
    made = ds.map(lambda r: result(int(r["id"])))
    assert made.to_arrow().to_pydict() == expected
    assert {name: cells(series) for name, series in made.to_pandas().items()} == expected


def test_what_arrow_lacks_becomes_a_struct_or_an_error(ds):
    made = ds.slice(0, 1).map(lambda r: {"pair": (np.eye(1, dtype="u1"), "a"), "z": 1 + 2j})
    assert made.to_arrow().to_pylist() == [{"pair": {"0": [[1]], "1": "a"}, "z": {"real": 1, "imag": 2}}]
    assert made.to_pandas()["z"].tolist() == [1 + 2j]
    mixed = ds.map(lambda r: {"x": [1, "a", len][r["id"]]})
    with pytest.raises(rio.SchemaError, match=r"feature 'x'.*to_pandas"):
        mixed.to_arrow()
    assert mixed.to_pandas()["x"].tolist() == [1, "a", len]


def test_stored_and_mapped_records_join(ds):
    both = rio.concat(ds, ds.map(lambda r: {"label": r["id"]}, only=["id"]))
    assert both.to_arrow()["label"].to_pylist() == cells(both.to_pandas()["label"]) == [BIG, None, -1, 0, 1, 2]
    assert next(iter(both.batch(6)))["label_present"].tolist() == [True, False, True, True, True, True]


def test_no_records_give_the_columns(ds):
    assert ds.slice(0, 0).to_arrow().schema == ds.to_arrow().schema
    assert ds.slice(0, 0).to_pandas().dtypes.equals(ds.to_pandas().dtypes)


def test_every_rank_gets_all_records(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    ds = rio.TFRecordDataset(write_numbered(tmp_path, [3, 4]))
    assert ds.to_arrow()["id"].to_pylist() == ds.to_pandas()["id"].tolist() == list(range(7))


@pytest.mark.parametrize("method", ["to_arrow", "to_pandas"])
def test_stages_that_give_other_rows_are_refused(ds, method):
    for other in ds.shuffle(), ds.repeat(2), ds.batch(2), ds.pack("id", 4), ds.shard(0, 2), rio.mix([ds, ds], [1, 2]):
        with pytest.raises(ValueError, match=rf"{method}\(\) cannot come after"):
            getattr(other, method)()


@pytest.mark.parametrize(
    ("method", "module", "needed"), [("to_arrow", "arrow", "pyarrow"), ("to_pandas", "frames", "pandas")]
)
def test_a_missing_package_names_the_extra(ds, monkeypatch, method, module, needed):
    monkeypatch.delitem(sys.modules, f"torchrec_io.explore.{module}", raising=False)
    monkeypatch.setitem(sys.modules, needed, None)
    with pytest.raises(ImportError, match=r"torchrec_io\[tables\]"):
        getattr(ds, method)()


def test_real_files_give_their_records(shared):
    for folder in sorted(path for path in (shared / "tfrecord").iterdir() if path.is_dir()):
        ds = rio.TFRecordDataset(real_files(folder), raw=folder.name.startswith("other_")).slice(0, 3)
        table, frame = ds.to_arrow(), ds.to_pandas()
        assert table.column_names == list(frame) == list(ds.features)
        for name in ds.features:
            expected = [listed(r[name]) if r.get(f"{name}_present", True) else None for r in ds.head()]
            assert repr(table[name].to_pylist()) == repr(expected), (folder, name)
