import zlib

import numpy as np
import pytest
import torch
from support import example, floats, ints, plain, strings, write_payloads

import torchrec_io as rio
from torchrec_io import Feature


@pytest.fixture
def make(tmp_path):
    def make(values, features=None):
        payloads = [example(other=ints(0), **({} if value is None else {"x": value})) for value in values]
        path = write_payloads(tmp_path / f"data{len(list(tmp_path.iterdir()))}", payloads)
        return rio.TFRecordDataset(path, {"x": features} if isinstance(features, Feature) else features)

    return make


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([ints(1), ints(2)], Feature("int64")),
        ([strings(b"a"), None], Feature("bytes", optional=True)),
        ([floats(1), b"", floats(), ints()], Feature("float32", optional=True)),
        ([ints(1, 2)] * 2, Feature("int64", (2,))),
        ([ints(1)] * 40_000 + [ints(1, 2)], Feature("int64", (None,))),
        ([ints(1, 2), None], Feature("int64", (None,), default=())),
        ([[floats(1, 2)], [floats(1, 2)] * 2], Feature("float32", (None, 2))),
        ([[ints(1)], []], Feature("int64", (None,))),
        ([[ints(1, 2, 3)] * 2] * 2, Feature("int64", (2, 3))),
        ([[ints(1), ints(1, 2)]], Feature("int64", (None, None))),
    ],
)
def test_inference_looks_at_every_record(make, values, expected):
    ds = make(values)
    assert ds.features["x"] == expected == eval(repr(expected))
    assert sum(len(batch["other"]) for batch in ds.batch(1000)) == len(values)


def test_missing_scalars_are_marked(make):
    batch = next(iter(make([floats(1), None]).batch(2)))
    assert batch["x"][1].isnan()
    assert (batch["x_present"].dtype, batch["x_present"].tolist()) == (torch.bool, [True, False])
    assert plain(list(make([None, strings(b"a")], ["x"]))) == [
        {"x": b"", "x_present": False},
        {"x": b"a", "x_present": True},
    ]


RAW = np.arange(6, dtype="<i2").tobytes()


@pytest.mark.parametrize(
    ("feature", "values", "expected"),
    [
        (Feature("int64", default=-1), [ints(1), None, b"", ints()], [1, -1, -1, -1]),
        (Feature("float32", (2,), default=0.5), [None, floats(1, 2)], [[0.5, 0.5], [1, 2]]),
        (Feature("int64", (None,), default=[7, 8]), [None, ints(1)], [[7, 8], [1]]),
        (Feature("int64", (None,)), [None] * 3 + [ints(1)], [[], [], [], [1]]),
        (Feature(str, default="é"), [None, strings("ü".encode())], ["é", "ü"]),
        (Feature(torch.bool), [ints(0), ints(1)], [False, True]),
        (Feature(np.uint8, (2, 2)), [ints(1, 2, 3, 255)], [[[1, 2], [3, 255]]]),
        (Feature("float64", (None, 2)), [floats(1, 2, 3, 4), [floats(5, 6)]], [[[1, 2], [3, 4]], [[5, 6]]]),
        (Feature("int16", (2, 3), encoding="raw"), [strings(RAW)], [[[0, 1, 2], [3, 4, 5]]]),
        (
            Feature("int16", (None, 3), encoding="raw"),
            [strings(RAW[:6], RAW[6:]), strings(b"")],
            [[[0, 1, 2], [3, 4, 5]], []],
        ),
        (Feature("int16", (None,), encoding="zlib"), [strings(zlib.compress(RAW))], [[0, 1, 2, 3, 4, 5]]),
        (Feature("bfloat16", encoding="raw"), [strings(b"\xc0\x3f")], [1.5]),
    ],
)
def test_given_features(make, feature, values, expected):
    records = list(make(values, feature))
    assert [plain(record["x"]) for record in records] == expected
    assert feature.is_text or {record["x"].dtype for record in records} == {feature.numpy_dtype}


@pytest.mark.parametrize(
    ("feature", "good", "bad", "cause"),
    [
        (Feature("int64"), ints(1), None, "missing from this record.*'other'.*default"),
        (Feature("int64"), ints(1), floats(1), "holds float32, but int64"),
        (Feature("int64", (2,)), ints(1, 2), ints(1, 2, 3), "3 values"),
        (Feature("int64", (None, 2)), ints(1, 2), ints(1, 2, 3), "3 values"),
        (Feature("int64", (None, 2)), [ints(1, 2)], [ints(1), ints(2, 3, 4)], "step of 1 values"),
        (Feature("int32"), ints(1), ints(2**31), "2147483648.*int32"),
        (Feature("uint64"), ints(1), ints(-1), "-1.*uint64"),
        (Feature("bool"), ints(1), ints(2), "value 2"),
        (Feature("float32"), ints(1), ints(2**24 + 1), "16777217"),
        (Feature("float64"), ints(1), ints(2**53 + 1), "9007199254740993"),
        (Feature("int64", default=0), floats(), floats(1), "holds float32, but int64"),
        (Feature("float16"), floats(1), floats(1e9), "float16"),
        (Feature(str), strings(b"a"), strings(b"\xff"), "UTF-8"),
        (Feature("float32", (None,)), None, strings(b"abcd"), "holds bytes.*encoding"),
        (Feature("int16", (None,), encoding="raw"), strings(b"ab"), strings(b"abc"), "3 bytes"),
        (
            Feature("int16", (6,), encoding="zlib"),
            strings(zlib.compress(RAW)),
            strings(zlib.compress(RAW * 99)),
            "inflates",
        ),
        (
            Feature("int16", (6,), encoding="zlib"),
            strings(zlib.compress(RAW)),
            strings(zlib.compress(RAW)[:-2]),
            "cut short",
        ),
        (Feature("int16", (None,), encoding="tensor"), None, strings(b"junk"), "TensorProto"),
        (None, ints(1), floats(1), "holds float32 here but int64 in .*record 0"),
    ],
)
def test_a_misfit_names_file_record_feature_and_cause(make, feature, good, bad, cause):
    with pytest.raises(rio.RecordError, match=rf"data0, record 2, byte offset \d+, feature 'x': .*{cause}") as caught:
        list(make([good, good, bad, good], feature).batch(4))
    assert (caught.value.record, caught.value.feature) == (2, "x")


@pytest.mark.parametrize("features", [["othr"], {"othr": Feature("int64")}, {"othr": Feature("int64", (None,))}])
def test_an_unknown_name_lists_the_nearest(make, features):
    with pytest.raises(rio.SchemaError, match=r"data0.*'othr'.*nearest names are 'other'"):
        list(make([ints(1)] * 3, features))


def test_the_rest_can_be_inferred_and_a_schema_serves_another_split(make):
    assert make([ints(1)], {"x": Feature("int8"), ...: ...}).features == {
        "x": Feature("int8"),
        "other": Feature("int64"),
    }
    train = make([ints(1, 2), None])
    assert plain(list(make([None], train.features).batch(1))) == [{"other": [0], "x": [[]], "x_length": [0]}]


def test_a_context_feature_and_a_feature_list_may_share_a_name(tmp_path):
    path = write_payloads(tmp_path / "data", [example(x=ints(1)) + example(x=[ints(2), ints(3)])])
    assert plain(list(rio.TFRecordDataset(path))) == [{"x@context": 1, "x@feature_lists": [2, 3]}]
    for features in ({"x": Feature("int64")}, ["x"]):
        with pytest.raises(rio.SchemaError, match="x@context"):
            list(rio.TFRecordDataset(path, features))


@pytest.mark.parametrize(
    "arguments",
    [
        {"dtype": "int65"},
        {"dtype": None},
        {"dtype": "float32", "default": 1j},
        {"dtype": "int8", "default": 300},
        {"dtype": str, "encoding": "raw"},
        {"dtype": "int8", "shape": (2,), "default": [1, 2, 3]},
        {"dtype": "int8", "encoding": "hex"},
    ],
)
def test_a_senseless_feature_is_refused_at_once(arguments):
    with pytest.raises((TypeError, ValueError)):
        Feature(**arguments)


def test_a_raw_value_of_another_size_among_good_ones(tmp_path):
    def read(odd, **options):
        values = [np.float32([1, 2]).tobytes()] * 40
        path = write_payloads(tmp_path / f"data{len(odd)}", [example(x=strings(v)) for v in [*values, odd, *values]])
        return list(rio.TFRecordDataset(path, {"x": rio.Feature("float32", (2,), encoding="raw", **options)}).batch(81))

    assert read(np.float32([3, 4]).tobytes())[0]["x"][39:42].tolist() == [[1, 2], [3, 4], [1, 2]]
    for odd, cause in ((bytes(12), "has 3 values"), (bytes(7), "no whole number of float32")):
        with pytest.raises(rio.SchemaError, match=f"record 40.*{cause}"):
            read(odd)
