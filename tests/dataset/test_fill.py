"""`mix(fill=True)` over unlike schemas."""

import pickle

import numpy as np
import pytest
from support import plain

import torchrec_io as rio
from torchrec_io import Feature


@pytest.fixture
def make(tmp_path):
    """A dataset of two records with these values. Each is a value, or a value and its `Feature`."""

    def make(number, **given):
        with rio.TFRecordWriter(tmp_path / str(number)) as writer:
            values = {name: value[0] if isinstance(value, tuple) else value for name, value in given.items()}
            writer.write_batch([{"part": number, **values}] * 2)
        features = {name: value[1] for name, value in given.items() if isinstance(value, tuple)}
        return rio.TFRecordDataset(writer.paths, {**features, ...: ...})

    return make


def rows_of(*parts):
    """A row of each part, from one batch. Every smaller batch must have the same keys."""
    mixed = pickle.loads(pickle.dumps(rio.mix(parts, [1] * len(parts), fill=True)))
    batch = plain(next(iter(mixed.batch(2 * len(parts)))))
    assert all(list(single) == list(batch) for single in mixed.batch(1))
    assert len({tuple(record) for record in mixed}) == 1 and "Reading fails" not in repr(mixed)
    order = [batch["part"].index(number) for number in range(len(parts))]
    return {name: [values[row] for row in order] for name, values in batch.items() if name != "part"}


def test_a_missing_feature_is_marked(make):
    lacking, whole = make(0), make(1, state=[1.0, 2.0], label=3, word=("a", Feature(str)), ids=([4], Feature("i8", -1)))
    assert rows_of(lacking, whole) == {
        **{"state": [[0, 0], [1, 2]], "label": [-1, 3], "word": ["", "a"], "ids": [[0], [4]], "ids_length": [0, 1]},
        **{f"{name}_present": [False, True] for name in ("state", "label", "word", "ids")},
    }
    with pytest.raises(rio.SchemaError, match="nothing"):
        list(rio.mix([lacking, whole], [1, 1]))
    batches = rio.mix([lacking, whole], [1, 1], fill=True).batch(max_tokens=4, by="ids")
    assert sum(int(batch["ids_length"].sum()) for batch in batches) == 2


@pytest.mark.parametrize("steps", [2, None])
def test_widths_are_padded(make, steps):
    narrow = make(0, action=([1.0, 2.0], Feature("float32", (steps, 1))))
    wide = make(1, action=([3.0, 4.0, 5.0, 6.0], Feature("float64", (steps, 2))))
    rows = rows_of(narrow, wide, make(2))
    assert rows["action"] == [[[1, 0], [2, 0]], [[3, 4], [5, 6]], [[0, 0], [0, 0]]]
    assert (rows["action_width"], rows["action_present"]) == ([1, 2, 0], [True, True, False])
    assert rio.mix([narrow, wide], [1, 1], fill=True).features["action"] == Feature("float64", (steps, 2))


def test_other_axes_that_differ_vary(make):
    rows = rows_of(
        make(0, x=np.ones((1, 2, 1), "u1"), y=np.ones((1, 2))), make(1, x=np.ones((2, 1, 2), "u1"), y=np.eye(2))
    )
    assert (rows["x_shape"], rows["x_width"]) == ([[1, 2, 2], [2, 1, 2]], [1, 2])
    assert np.sum(rows["x"], (1, 2, 3)).tolist() == [2, 4] and rows["y_length"] == [1, 2]


@pytest.mark.parametrize("both", [False, True])
def test_the_results_of_maps_are_filled(make, both):
    mapped, other = make(0, x=np.ones((1, 2), "f"), n=1.5, word="a").map(dict), make(1)
    rows = rows_of(mapped, other.map(dict) if both else other)
    assert (rows["x"], rows["n"], rows["word"]) == ([[[1, 1]], [[0, 0]]], [1.5, 0], [b"a", b""])
    assert rows["x_present"] == rows["n_present"] == [True, False]


@pytest.mark.parametrize("other", ["a", 1.5, [1, 2]])
def test_unlike_kinds_are_refused_by_name(make, other):
    with pytest.raises(rio.SchemaError, match=r"'x'.*padding cannot make alike"):
        list(rio.mix([make(0, x=1), make(1, x=other)], [1, 1], fill=True))
