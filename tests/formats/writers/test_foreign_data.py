"""Other libraries' data gets an error that says what to do, and doing that works."""

import re

import pytest
import torch
from writers_support import MINDRECORD, TFRECORD, each_format, numbers, record

from torchrec_io import convert


class DataFrame:
    """Like pandas's, it yields the names of its columns."""

    itertuples = None

    def __iter__(self):
        return iter(["n", "x"])

    def to_dict(self, orient):
        return [record(0), record(1)]


class DatasetDict(dict):
    column_names = None


FOREIGN = [(DataFrame(), "data.to_dict('records')"), (DatasetDict(train=[record(0), record(1)]), "data['train']")]


@each_format
@pytest.mark.parametrize(("data", "advice"), FOREIGN)
def test_what_yields_keys_is_refused_with_the_way_to_its_records(format, data, advice, tmp_path):
    with format.open(tmp_path / "x") as writer:
        with pytest.raises(TypeError, match=re.escape(f"call {format.put_many.__name__}({advice})")):
            format.put_many(writer, data)
        format.put_many(writer, eval(advice))
    assert numbers(format.dataset(writer.paths)) == [0, 1]


@each_format
def test_a_dataset_is_no_record_and_its_tuples_need_names(format, tmp_path):
    data = torch.utils.data.TensorDataset(torch.arange(2), torch.zeros(2, 4))
    with format.open(tmp_path / "x") as writer:
        with pytest.raises((TypeError, ValueError), match=rf"not TensorDataset; .* {format.put_many.__name__}\(data\)"):
            format.put(writer, data)
        with pytest.raises((TypeError, ValueError), match="not tuple; give its parts names"):
            format.put_many(writer, data)


@pytest.mark.parametrize(
    ("converter", "format"), [(convert.to_tfrecord, TFRECORD), (convert.to_mindrecord, MINDRECORD)]
)
def test_a_converter_takes_a_torch_dataset_and_tells_how_to_give_it_a_frame(converter, format, tmp_path):
    with pytest.raises(TypeError, match=r"call to_\w+\(data.to_dict\('records'\)\)"):
        converter(DataFrame(), tmp_path / "x")
    made = converter(torch.utils.data.Subset([record(0), record(1)], [0, 1]), tmp_path / "x")
    assert numbers(format.dataset(made.paths)) == [0, 1]
