import gc
import json
import os
import sys

import numpy as np
import pytest
import torch
from support import example, floats, framed, ints, plain, strings

import torchrec_io as rio
from torchrec_io import Feature, TFRecordWriter
from torchrec_io.columns.codecs import protos

DTYPES = ["bool", *(f"{u}int{bits}" for bits in (8, 16, 32, 64) for u in ("", "u")), "float16", "float32", "float64"]
DTYPES += ["complex64", "complex128"]


def written(path, records, **options):
    with TFRecordWriter(path, **options) as writer:
        for record in records:
            writer.write(record)
    return rio.TFRecordDataset(writer.paths)


def test_the_bytes_are_those_of_the_format(tmp_path):
    edges = [sign * (2**bits + d) for bits in range(63) for d in (-1, 0) for sign in (1, -1)] + [-(2**63), 2**63 - 1]
    message = protos.parse("SequenceExample", example(m=ints(1)))
    records = [
        {"i": edges, "f": 0.1, "s": "é", "l": [b"a", "b" * 300], "e": [], "z": b"", "n": None},
        b"abc",
        message,
        {},
    ]
    with TFRecordWriter(tmp_path / "data") as writer:
        for record in records:
            writer.write(record)
    first = example(
        i=ints(*edges), f=floats(0.1), s=strings("é".encode()), l=strings(b"a", b"b" * 300), e=b"", z=strings(b"")
    )
    assert (tmp_path / "data").read_bytes() == framed([first, b"abc", example(m=ints(1)), example()])


@pytest.mark.parametrize("shapes", [[(2, 3), (2, 3)], [(0, 3), (2, 3)], [(1, 2, 0), (3, 1, 2)]])
def test_arrays_come_back_with_dtype_and_shape(tmp_path, shapes):
    rng = np.random.default_rng(0)
    records = [{dtype: (rng.random(shape) * 100).astype(dtype) for dtype in DTYPES} for shape in shapes]
    for record, found in zip(records, written(tmp_path / "data", records), strict=True):
        for name, array in record.items():
            np.testing.assert_array_equal(found[name], array, strict=True)


@pytest.mark.parametrize("odd", [None, [], ["a", b"b"], [bytearray(b"a"), "b"], (b"a",), [np.str_("é"), "b"]])
@pytest.mark.parametrize("kind", [bytes, str])
def test_lists_of_strings_are_written_as_the_format_has_them(tmp_path, odd, kind):
    sizes = [0, 1, 127, 128, 1010, 1015, 1016, 1017, 1021, 1024, 20_000, *range(50)]
    rows = [["é" * (i % 2) + "x" * size] * (1 + i % 3) for i, size in enumerate(sizes)]
    rows = rows if kind is str else [[word.encode() for word in row] for row in rows]
    rows[30] = rows[30] if odd is None else odd
    stored = [[word.encode() if isinstance(word, str) else bytes(word) for word in row] for row in rows]
    expected = framed([example(words=strings(*row) if row else b"") for row in stored])
    written(tmp_path / "one", [{"words": row} for row in rows])
    with TFRecordWriter(tmp_path / "all") as writer:
        writer.write_batch({"words": rows})
    assert (tmp_path / "one").read_bytes() == (tmp_path / "all").read_bytes() == expected


@pytest.mark.parametrize(("odd", "cause"), [(["a", 1], "mixes strings"), (["a", "\ud800"], "surrogate")])
def test_a_list_with_a_string_that_cannot_be_written_is_named(tmp_path, odd, cause):
    with TFRecordWriter(tmp_path / "data") as writer, pytest.raises(rio.SchemaError, match=f"record 57.*{cause}"):
        writer.write_batch({"words": [["a"]] * 57 + [odd]})


def test_what_the_lists_cannot_hold_is_not_narrowed(tmp_path):
    record = {
        "double": np.array([0.1, 1e300]),
        "scalar": np.float64(0.1),
        "large": np.array([2**64 - 1, 1], np.uint64),
        "turned": np.arange(6).reshape(2, 3).T.astype(">i4"),
        "brain": torch.full((1, 2), 1.5, dtype=torch.bfloat16),
        "steps": [np.array([1, 2]), np.array([3])],
        "tensor": torch.tensor([1.5, 2], requires_grad=True),
    }
    ds = written(tmp_path / "data", [record, {**record, "scalar": None, "steps": []}])
    assert plain(ds.head(1)) == [{**plain(record), "scalar_present": True}]
    assert next(iter(ds.batch(2)))["brain"].dtype == torch.bfloat16


@pytest.mark.parametrize("extra", [{}, {"matrix": np.ones((50, 2, 2)), "lists": [[i] * (i % 3) for i in range(50)]}])
def test_write_batch_writes_what_write_does(tmp_path, extra):
    columns = {
        "scalars": np.arange(-25, 25, dtype=np.int8),
        "fixed": torch.rand(50, 3),
        "varying": [np.arange(i) for i in range(50)],
        "text": [str(i) * i for i in range(50)],
        **extra,
    }
    rows = [{name: column[i] for name, column in columns.items()} for i in range(50)]
    written(tmp_path / "rows", rows + rows[:1] + rows)
    with TFRecordWriter(tmp_path / "columns") as writer:
        writer.write_batch(columns)
        writer.write_batch({name: column[:0] for name, column in columns.items()})
        writer.write_batch(rows[:1])
        writer.write_batch(columns)
    assert (tmp_path / "columns").read_bytes() == (tmp_path / "rows").read_bytes()


@pytest.mark.parametrize("compression", [None, "GZIP", "zlib"])
def test_shards(tmp_path, compression):
    written(tmp_path / "data", [{"id": i} for i in range(5)], shards=7, compression=compression)
    assert sorted(os.listdir(tmp_path)) == [f"data-0000{i}-of-00007" for i in range(7)]
    assert [record["id"] for record in rio.TFRecordDataset(tmp_path / "data@7")] == list(range(5))
    with pytest.raises(FileExistsError):
        TFRecordWriter(tmp_path / "data", shards=2)
    written(tmp_path / "data", [{"id": 1}], shards=2, overwrite=True)
    assert len(os.listdir(tmp_path)) == 2


def test_files_appear_only_when_complete_and_are_not_overwritten(tmp_path):
    path = tmp_path / "new" / "data"
    with TFRecordWriter(path) as writer:
        writer.write(bytes(5 << 20))
        assert not path.exists()
    before = path.read_bytes()
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        TFRecordWriter(path)
    with pytest.raises(KeyError), TFRecordWriter(path, overwrite=True) as writer:
        writer.write(b"new")
        raise KeyError
    with pytest.warns(RuntimeWarning, match="never closed"):
        TFRecordWriter(path, overwrite=True).write(b"new")
        gc.collect()
    assert (os.listdir(path.parent), path.read_bytes()) == (["data"], before)


@pytest.mark.parametrize(
    "value",
    [
        2**63,
        [1, 2**64],
        [2**63],
        [1, "a"],
        ["a", 1],
        {"a": 1},
        1e300,
        1.5,
        [[1], [1.5]],
        [1, None],
        [1, 0.5],
        np.ones((1, 1), int),
        np.ma.array([1, 2], mask=[0, 1]),
        [np.ma.masked],
        [b"a", 1],
        "\ud800",
    ],
)
def test_a_refused_record_names_its_place_and_loses_nothing(tmp_path, value):
    with TFRecordWriter(tmp_path / "data") as writer:
        writer.write({"x": 1})
        with pytest.raises(rio.SchemaError, match="data, record 1, feature 'x'"):
            writer.write({"y": 1.5, "x": value})
        with pytest.raises(rio.SchemaError, match="record 2, feature 'x'"):
            writer.write_batch({"x": [5, value]})
        with pytest.raises(rio.SchemaError, match="differ in length"):
            writer.write_batch({"x": [1], "y": [1, 2]})
        writer.write({"x": 2})
    assert plain(list(rio.TFRecordDataset(tmp_path / "data"))) == [{"x": 1}, {"x": 2}]


def test_scalars_are_checked_after_others_of_their_class(tmp_path):
    good = {"i": 1, "f": 0.5, "s": "a"}
    with TFRecordWriter(tmp_path / "data") as writer:
        for name, value, cause in [("i", 2**63, "fit int64"), ("f", 1e39, "too large"), ("s", "\ud800", "surrogate")]:
            writer.write(good)
            with pytest.raises(rio.SchemaError, match=f"feature '{name}': .*{cause}"):
                writer.write({"new": b"", **good, name: value})
        writer.write({**good, "new": 1})
    assert [record["new_present"] for record in rio.TFRecordDataset(tmp_path / "data")] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    "columns",
    [
        {"\ud800": ["a"] * 50},
        {3: np.arange(50)},
        {"x": ["\ud800"] * 50},
        {"x": np.ma.masked_equal(range(50), 1)},
        {"y": np.ones(50, "f")},
    ],
)
def test_a_refused_column_loses_nothing(tmp_path, columns):
    with TFRecordWriter(tmp_path / "data") as writer:
        writer.write({"y": 1})
        with pytest.raises(rio.SchemaError, match=r"data, record [12]"):
            writer.write_batch(columns)
    assert plain(list(rio.TFRecordDataset(tmp_path / "data"))) == [{"y": 1}]


def test_feature_lists_are_those_of_protobuf(tmp_path):
    steps = {"i": [[-1, 2**40], [], np.zeros(0, int)], "f": [np.ones(200, "f")] * 2, "s": [["a", b"b"], [b""]]}
    with TFRecordWriter(tmp_path / "data") as writer:
        writer.write_batch([{"c": 1, **steps, "n": None}, b"", steps])
    lists = {
        "i": [ints(-1, 2**40), b"", ints()],
        "f": [floats(*[1] * 200)] * 2,
        "s": [strings(b"a", b"b"), strings(b"")],
    }
    found = [protos.parse("SequenceExample", r["record"]) for r in rio.TFRecordDataset(tmp_path / "data", raw=True)]
    wanted = [protos.parse("SequenceExample", one) for one in (example(c=ints(1), **lists), b"", example(**lists))]
    wanted[2].ClearField("context")
    assert found == wanted


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_many_blocks_keep_their_order(tmp_path, compression):
    records = [{"n": n, "data": np.random.default_rng(n).bytes(100_000)} for n in range(120)]
    with TFRecordWriter(tmp_path / "data", 2, compression) as writer:
        writer.write_batch(records[:71])
        for record in records[71:]:
            writer.write(record)
    assert list(rio.TFRecordDataset(writer.paths)) == records


TENSORFLOW = """
import json, sys
import numpy as np, tensorflow as tf
folder, found = sys.argv[1], []
for compression in ("", "GZIP", "ZLIB"):
    for payload in tf.data.TFRecordDataset(f"{folder}/ours{compression}", compression):
        context, lists = tf.io.parse_single_sequence_example(
            payload,
            {"ids": tf.io.RaggedFeature(tf.int64), "f": tf.io.FixedLenFeature([], tf.float32),
             "m": tf.io.FixedLenFeature([], tf.string)},
            {"steps": tf.io.FixedLenSequenceFeature([2], tf.float32, allow_missing=True)},
        )
        context["m"] = tf.io.parse_tensor(context["m"], tf.float64)
        found.append({name: value.numpy().tolist() for name, value in {**context, **lists}.items()})
    with tf.io.TFRecordWriter(f"{folder}/theirs{compression}", compression) as writer:
        example = tf.train.Example()
        tensors = {name: tf.io.serialize_tensor(np.array([[0, 1, 1]], name)).numpy() for name in sys.argv[2:]}
        tensors.update({f"listed {name}": tf.make_tensor_proto(1, name, [3]).SerializeToString()
                        for name in sys.argv[2:] if name != "bool"})
        tensors["text"] = tf.io.serialize_tensor(["a", "é"]).numpy()
        for name, tensor in tensors.items():
            example.features.feature[name].bytes_list.value.append(tensor)
        writer.write(example.SerializeToString())
print(json.dumps(found))
"""


def test_tensorflow_reads_what_we_write_and_we_read_what_it_writes(tmp_path, oracle):
    records = [
        {"ids": [-i, 2**40] * i, "f": i / 2, "m": np.full((i, 2), 0.1), "steps": [[1.0, i]] * i} for i in range(4)
    ]
    for compression in ("", "GZIP", "ZLIB"):
        written(tmp_path / f"ours{compression}", records, compression=compression)
    assert json.loads(oracle("tensorflow", TENSORFLOW, tmp_path, *DTYPES)) == plain(records) * 3
    assert set(rio.TFRecordDataset(tmp_path / "theirs*").features.values()) == {Feature("bytes")}
    features = {name: Feature(name, (1, None), encoding="tensor") for name in DTYPES}
    features |= {f"listed {name}": Feature(name, (3,), encoding="tensor") for name in DTYPES[1:]}
    features["text"] = Feature(str, (None,), encoding="tensor")
    expected = {name: ["a", "é"] if name == "text" else [1, 1, 1] if " " in name else [[0, 1, 1]] for name in features}
    assert plain(list(rio.TFRecordDataset(tmp_path / "theirs*", features))) == [expected] * 3


@pytest.mark.parametrize(
    "order", ["tensorflow, torchrec_io.columns.codecs.protos", "torchrec_io.columns.codecs.protos, tensorflow"]
)
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="TensorFlow then runs on another Python than our packages")
@pytest.mark.slow
def test_importing_beside_tensorflow(tmp_path, oracle, order):
    """Our environment's packages are put after TensorFlow's, as if both were installed in one."""
    code = f"""
import sys
sys.path += {[path for path in sys.path if "site-packages" in path]!r}
for name in {order.split(", ")!r}:
    __import__(name)
    if name != "tensorflow":
        import torchrec_io as rio
        rio.columns.codecs.protos.message("Feature"), rio.TFRecordDataset
import tensorflow as tf
example = tf.train.Example(features={{"feature": {{"x": {{"int64_list": {{"value": [4]}}}}}}}})
with rio.TFRecordWriter(sys.argv[1]) as writer:
    writer.write(example)
print(next(iter(rio.TFRecordDataset(sys.argv[1]).batch(1))))
"""
    assert oracle("tensorflow", code, tmp_path / "data").strip() == "{'x': tensor([4])}"
