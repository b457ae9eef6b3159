import collections

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import example, floats, ints, plain, strings, write_payloads

import torchrec_io as rio
from torchrec_io.collate import PadCollate, pad_collate

ROWS = [{"x": np.array([1, 2, 3]), "y": 1}, {"x": np.array([4]), "y": 2}]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"x": [[1, 2, 3], [4, 0, 0]]}),
        ({"pad_value": -1, "side": "left"}, {"x": [[1, 2, 3], [-1, -1, 4]]}),
        ({"pad_value": {"x": 9}, "multiple_of": 2}, {"x": [[1, 2, 3, 9], [4, 9, 9, 9]]}),
        ({"pad_to": 4}, {"x": [[1, 2, 3, 0], [4, 0, 0, 0]]}),
        ({"pad_to": {"x": 2}, "truncate": True}, {"x": [[1, 2], [4, 0]], "x_length": [2, 1]}),
        ({"masks": True, "side": "left"}, {"x": [[1, 2, 3], [0, 0, 4]], "x_mask": [[1, 1, 1], [0, 0, 1]]}),
        ({"layout": "jagged"}, {"x": [1, 2, 3, 4], "x_offsets": [0, 3, 4]}),
    ],
)
def test_options(options, expected):
    assert plain(PadCollate(**options)(ROWS)) == {"x_length": [3, 1], "y": [1, 2], **expected}


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({"pad_to": 2}, ROWS, "'x'.*row 0.*length 3.*truncate=True"),
        ({"pad_value": {"z": 1}}, ROWS, "'z'.*nearest"),
        ({"pad_value": -1}, [np.ones(1, np.uint8)], "does not fit"),
        ({"pad_value": 0.5}, ROWS, "does not fit"),
        ({"truncate": True}, ROWS, "needs pad_to"),
        ({"side": "top"}, ROWS, "side"),
        ({}, [{"a": 1}, {"b": 1}], "row 1.*keys"),
        ({}, [{"a": 1}, {"a": [1]}], "'a'.*row 1.*list"),
        ({}, [{"a": np.ones((1, 1))}, {"a": np.ones(1)}], "'a'.*row 1.*shape"),
    ],
)
def test_refusals(options, rows, message):
    with pytest.raises(ValueError, match=message):
        PadCollate(**options)(rows)


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=6),
    st.sampled_from([(), (3,), (2, 2)]),
    st.sampled_from(["left", "right"]),
    st.sampled_from([torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64, torch.bool]),
)
def test_padding_agrees_with_torch(lengths, inner, side, dtype):
    rows = [torch.randint(0, 100, (n, *inner)).to(dtype) for n in lengths]
    batch = PadCollate(side=side, pad_value=1)([{"x": row} for row in rows])
    assert batch["x"].dtype == dtype
    assert batch["x"].equal(torch.nn.utils.rnn.pad_sequence(rows, True, 1, side))
    assert batch["x_length"].tolist() == lengths


def test_other_datasets_items():
    Pair = collections.namedtuple("Pair", "x y")
    assert plain(pad_collate([(torch.ones(2), 0, "a"), (torch.ones(1), 1, "b")])) == [
        [[1, 1], [1, 0]],
        [0, 1],
        ["a", "b"],
    ]
    assert pad_collate([Pair([1], 2.5), Pair([], 3)]).x.tolist() == [[1], [0]]
    assert plain(pad_collate([[torch.ones(1), 5], [torch.ones(2), 6]])) == [[[1, 0], [1, 1]], [5, 6]]
    assert plain(pad_collate([[1, 2], [3]])) == [[1, 2], [3, 0]]
    assert plain(pad_collate([{"a": {"b": [1]}, "n": None}] * 2)) == {
        "a": {"b": [[1], [1]], "b_length": [1, 1]},
        "n": [None] * 2,
    }
    images = pad_collate([{"x": np.ones((1, 2), np.uint8)}, {"x": np.ones((2, 1), np.uint8)}])
    assert plain(images) == {"x": [[[1, 1], [0, 0]], [[1, 0], [1, 0]]], "x_length": [1, 2], "x_shape": [[1, 2], [2, 1]]}


def test_the_datas_own_length_key_stays():
    assert plain(pad_collate([{"x": [1], "x_length": 7}])) == {"x": [[1]], "x_length_": [1], "x_length": [7]}


@pytest.mark.parametrize(
    "options",
    [{}, {"masks": True, "side": "left", "pad_value": 7}, {"layout": "jagged"}, {"pad_to": 1, "truncate": True}],
)
@pytest.mark.parametrize("size", [1, 3])
def test_with_features_it_gives_exactly_what_batch_gives(tmp_path, options, size):
    same = {"fixed": ints(1, 2), "name": strings(b"n"), "two": strings(b"a", b"b"), "half": floats(0.5)}
    payloads = [
        example(
            **same,
            x=ints(1, 2),
            maybe=ints(1),
            words=strings(b"a", b"b"),
            steps=[floats(1, 2)],
            ragged=[ints(1), ints(2, 3)],
            rows=ints(1, 2),
            nested=[strings(b"a", b"b"), strings()],
        ),
        example(**same, x=ints(), steps=[], ragged=[], rows=ints(), nested=[]),
        example(
            **same,
            x=ints(3),
            words=strings(b"c"),
            steps=[floats(3, 4)] * 2,
            ragged=[ints()],
            rows=ints(1, 2, 3, 4),
            nested=[strings(b"c")],
        ),
    ]
    given = {"rows": rio.Feature("int32", (2, None)), "half": rio.Feature(torch.bfloat16), ...: ...}
    ds = rio.TFRecordDataset(write_payloads(tmp_path / "data", payloads), given)
    records, batches = list(ds), list(ds.batch(size, **options))
    for start, batch in zip(range(0, 3, size), batches):
        collated = PadCollate(features=ds.features, **options)(records[start : start + size])
        assert list(collated) == list(batch) == list(batches[0])
        for key, value in batch.items():
            assert plain(collated[key]) == plain(value), key
            assert getattr(collated[key], "dtype", list) == getattr(value, "dtype", list), key
    if size == 3 and not options:
        assert plain({key: value for key, value in batch.items() if key.startswith("ragged")}) == {
            "ragged": [[[1, 0], [2, 3]], [[0, 0], [0, 0]], [[0, 0], [0, 0]]],
            "ragged_length": [2, 0, 1],
            "ragged_step_length": [[1, 2], [0, 0], [0, 0]],
            "ragged_shape": [[2, 2], [0, 0], [1, 0]],
        }
        assert batch["rows_shape"].tolist() == [[2, 1], [2, 0], [2, 2]]
        assert batch["half"].dtype == torch.bfloat16
