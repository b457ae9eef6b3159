"""A DataLoader that batches our records gives exactly what its `collate_fn` makes of them."""

import numpy as np
import pytest
import torch
from support import all_ids, example, floats, ints, numbered, strings, write_payloads
from torch.utils.data import DataLoader, Subset, default_collate

import torchrec_io as rio
from torchrec_io import Feature, PadCollate

FEATURES = {
    "id": Feature("int32"),
    "half": Feature("bfloat16"),
    "pair": Feature("int64", (2,)),
    "square": Feature("float32", (2, 2)),
    "name": Feature("str"),
    "two_names": Feature("bytes", (2,)),
    "maybe": Feature("float32", optional=True),
    "ids": Feature("int64", (None,)),
    "rare": Feature("int64", (None,), optional=True),
    "frames": Feature("float32", (None, 2)),
    "sideways": Feature("float32", (2, None)),
    "ragged": Feature("int64", (None, None)),
    "words": Feature("bytes", (None,)),
}
FIXED = list(FEATURES)[:7]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    def record(i):
        some = {"maybe": floats(i), "rare": ints(i, i)} if i % 7 == 0 else {}
        fixed = {"id": ints(i), "half": floats(i / 3), "pair": ints(i, -i), "square": floats(i, 1, 2, 3)}
        texts = {
            "name": strings(b"n%d" % i),
            "two_names": strings(b"a", b"%d" % i),
            "words": strings(*[b"w"] * (i % 3)),
        }
        steps = {"frames": [floats(i, j) for j in range(i % 4)], "ragged": [ints(*range(j)) for j in range(i % 4)]}
        lists = {"ids": ints(*range(i % 5)), "sideways": floats(*range(i % 3 * 2))}
        return example(**some, **fixed, **texts, **steps, **lists)

    return write_payloads(tmp_path_factory.mktemp("fetchers") / "data", map(record, range(300)))


def exact(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return type(value), [(key, exact(part)) for key, part in value.items()]
    return (type(value), list(map(exact, value))) if isinstance(value, list | tuple) else (type(value), value)


def outcome(batches):
    try:
        return exact(list(batches))
    except (ValueError, RuntimeError) as error:
        return type(error), str(error)


COLLATES = {
    "default": default_collate,
    "pad_collate": rio.pad_collate,
    "features": PadCollate(FEATURES),
    "options": PadCollate(pad_value=1, side="left", multiple_of=4, masks=True),
    "jagged": PadCollate(FEATURES, layout="jagged"),
    "truncate": PadCollate(pad_to=1, truncate=True),
    "too long": PadCollate(pad_to=3),
    "other features": PadCollate({"pair": Feature("int64", (None,)), "ids": Feature("int64", (4,))}),
}


@pytest.mark.parametrize("collate", COLLATES.values(), ids=COLLATES)
def test_batches_equal_those_of_the_records(path, collate):
    for names in [FIXED, FEATURES, *([name] for name in FEATURES)]:
        ds = rio.TFRecordDataset(path, {name: FEATURES[name] for name in names})
        records = list(ds)
        for size in (7, 130):
            expected = outcome(collate(records[i : i + size]) for i in range(0, len(records), size))
            assert outcome(DataLoader(ds, size, collate_fn=collate)) == expected, names
            assert outcome(DataLoader(ds.indexed(), size, collate_fn=collate)) == expected, names


@pytest.mark.parametrize("collate", [default_collate, rio.pad_collate])
def test_workers_give_the_same(path, collate):
    ds = rio.TFRecordDataset(path, {name: FEATURES[name] for name in FIXED})
    expected = outcome(DataLoader(list(ds), 32, collate_fn=collate))
    assert outcome(DataLoader(ds, 32, collate_fn=collate, num_workers=2)) == expected
    assert outcome(DataLoader(ds.indexed(), 32, collate_fn=collate, num_workers=2)) == expected


def test_code_between_the_dataset_and_the_dataloader_sees_records(tmp_path):
    class Doubled(rio.Dataset):
        def __iter__(self):
            return ({"id": np.asarray(record["id"]).repeat(1) * 2} for record in super().__iter__())

    ds = numbered(tmp_path, 20)
    assert all_ids(DataLoader(Doubled(ds.source), 8)) == list(range(0, 40, 2))
    assert all_ids(DataLoader(Subset(ds.indexed(), [5, 3]), 2, collate_fn=rio.pad_collate)) == [5, 3]
    sorting = DataLoader(ds, 4, collate_fn=lambda records: rio.pad_collate(sorted(records, key=lambda r: -r["id"])))
    assert all_ids(sorting)[:4] == [3, 2, 1, 0]
    batches = DataLoader(Doubled(ds.batch(8)._pipeline), None)
    assert all(isinstance(batch["id"], torch.Tensor) for batch in batches)


def test_batches_before_a_fault_arrive_and_the_iterator_keeps_failing(tmp_path):
    path = write_payloads(tmp_path / "data", [example(id=ints(*[i] * (1 + (i == 205)))) for i in range(300)])
    batches = iter(DataLoader(rio.TFRecordDataset(path, {"id": Feature("int64")}), 10))
    assert all_ids(next(batches) for _ in range(20)) == list(range(200))
    for _ in range(3):
        with pytest.raises(rio.SchemaError, match="record 205"):
            next(batches)
