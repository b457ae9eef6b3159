import collections
import dataclasses
import itertools
from unittest import mock

import pytest
import torch
from support import all_ids, numbered, plain
from torch.utils.data import DataLoader

import torchrec_io as rio
from torchrec_io.runtime.device import Transfer

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def ds(tmp_path):
    return numbered(tmp_path, [3000, 2000]).shuffle(seed=0).batch(64)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=gpu)])
@pytest.mark.usefixtures("forking")
def test_everything_moves_but_what_is_kept(ds, device, workers):
    nested = ds.map(lambda batch: {**batch, "pair": (batch["id"], [batch["id"].numpy()]), "text": ["a"]})
    batch = next(iter(rio.Loader(nested, device, workers, keep_on_cpu=["x_length"])))
    assert {t.device.type for t in (batch["x"], batch["id"], batch["pair"][0], batch["pair"][1][0])} == {device}
    assert (batch["x_length"].device.type, batch["text"]) == ("cpu", ["a"])
    with pytest.raises(rio.SchemaError, match="nearest names are 'x_length'"):
        next(iter(rio.Loader(ds, device, keep_on_cpu=["x_lengths"])))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=gpu)])
def test_objects_move_and_keep_their_types(ds, device):
    class Tagged(torch.Tensor):
        pass

    class Holder:
        def to(self, device):
            self.device = device

    Frozen = dataclasses.make_dataclass("Frozen", ["x", "x_length"], frozen=True, slots=True)

    def wrap(batch):
        packed = torch.nn.utils.rnn.pack_padded_sequence(batch["x"], batch["x_length"], True, enforce_sorted=False)
        counts = collections.defaultdict(list, id=batch["id"].as_subclass(Tagged))
        return Frozen(batch["x"], batch["x_length"]), packed, counts, Holder()

    frozen, packed, counts, holder = next(iter(rio.Loader(ds.map(wrap), device, keep_on_cpu=["x_length"])))
    assert {t.device.type for t in (frozen.x, packed.data, packed.sorted_indices, counts["id"], holder)} == {device}
    assert {t.device.type for t in (frozen.x_length, packed.batch_sizes)} == {"cpu"}
    odd = ds.map(lambda batch: (batch["x"].max(0), collections.deque(["a", batch["id"], "b"])))
    largest, queue = next(iter(rio.Loader(odd, device)))
    assert (largest.values.device.type, type(queue), queue[1].device.type) == (device, collections.deque, device)
    assert (type(counts["id"]), counts["other"]) == (Tagged, [])


@gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_no_buffer_is_reused_while_a_slow_gpu_still_needs_it(ds, workers):
    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in rio.Loader(ds, "cuda", workers):
            torch.cuda._sleep(20_000_000)
            sums.append(batch["x"].sum(1) + batch["id"])
    torch.cuda.synchronize()
    assert plain(sums) == plain([batch["x"].sum(1) + batch["id"] for batch in rio.Loader(ds)])


@gpu
def test_resume_counts_what_was_handed_out_and_not_what_was_copied(ds):
    loader = rio.Loader(ds, "cuda", keep_on_cpu=["id", "x_length"])
    first = list(itertools.islice(loader, 5))
    torch.nn.utils.rnn.pack_padded_sequence(first[0]["x"], first[0]["x_length"], True, enforce_sorted=False)
    loader.load_state_dict(loader.state_dict())
    assert sorted(all_ids(first) + all_ids(loader)) == list(range(5000))


@gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_stock_pinning(ds, workers):
    batches = list(DataLoader(ds, batch_size=None, num_workers=workers, pin_memory=True))
    assert all(tensor.is_pinned() for batch in batches for tensor in batch.values())
    assert sorted(all_ids(batches)) == list(range(5000))


def test_the_joined_copy_with_cuda_stood_in_for(ds, monkeypatch):
    """Runs what a GPU would, short of its streams, so that a machine without one checks the rest."""
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **options: empty(*size, **options))
    monkeypatch.setattr(torch.Tensor, "record_stream", mock.Mock())
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    transfer = Transfer(torch.device("cpu"), ["x_length"])
    transfer._stream = mock.Mock()
    odd = {"none": empty(0, 2), "one": torch.tensor(1.5), "flags": torch.tensor([True]), "turned": torch.eye(2, 3).T}
    items = [{**batch, "odd": (odd, "text")} for batch in itertools.islice(ds, 3)]
    moved = [transfer.complete(item) for item in transfer.begin(items)]
    assert plain(moved) == plain(items)
    assert moved[0]["x_length"] is items[0]["x_length"]
    assert moved[0]["id"].untyped_storage().nbytes() == items[0]["id"].nbytes
