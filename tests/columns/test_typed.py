"""Columns made from the values that users' code returns."""

import numpy as np
import pytest
import torch

from torchrec_io import Feature
from torchrec_io.columns.typed import typed
from torchrec_io.errors import RowError

IDS = Feature("int32", (None,))


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_rows_of_any_kind_give_the_same_column(kind):
    column = typed([kind(row) for row in ([1, 2], [], [3])], IDS, "x")
    assert (column.values.dtype, column.values.tolist(), column.offsets[0].tolist()) == ("i4", [1, 2, 3], [0, 2, 2, 3])


def test_one_rows_floats_do_not_round_anothers_integers():
    assert typed([[2**62 + 1], [1.0]], Feature("int64", (None,)), "x").values.tolist() == [2**62 + 1, 1]
    assert typed([2**62 + 1, 1.0], Feature("int64"), "x").values.tolist() == [2**62 + 1, 1]


@pytest.mark.parametrize("bad", [[2**40], [0.5], ["a"], [[1]], [None], 3])
def test_an_error_names_its_row(bad):
    with pytest.raises(RowError) as caught:
        typed([[1], [2, 3], bad, [4]], IDS, "x")
    assert (caught.value.row, caught.value.feature) == (2, "x")
