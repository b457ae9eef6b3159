import collections
import contextlib
import dataclasses
import itertools
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
from support import all_ids, numbered, plain
from torch.utils.data import DataLoader

import torchrec_io as rio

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


def odd_tensors(batch):
    flat = torch.arange(6.0, device="cpu")
    masked = torch.masked.masked_tensor(flat, flat > 2)
    odd = [flat[:0], flat[1], flat > 2, flat.view(2, 3).T, flat[:1].expand(4), (flat * 1j).conj()]
    return {**batch, "odd": odd, "masked": masked, "sparse": flat.to_sparse()}


def check_odd_tensors(batch):
    expected = odd_tensors({})
    assert [tensor.tolist() for tensor in batch["odd"]] == [tensor.tolist() for tensor in expected["odd"]]
    assert batch["masked"].get_data().tolist() == batch["sparse"].to_dense().tolist() == list(range(6))


@pytest.fixture
def cuda_calls(monkeypatch):
    """Stands in for CUDA, and lists each call with its thread and the current device."""
    calls, current, to = [], [0], torch.Tensor.to

    def note(name):
        calls.append((name, threading.current_thread(), current[-1]))

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    def pin(tensor):
        assert type(tensor) is torch.Tensor
        note("pin")
        return tensor.clone()

    def move(tensor, *where, **options):
        if where[:1] != (torch.device("cuda", 3),):
            return to(tensor, *where, **options)
        note("copy" if options.get("non_blocking") else "wait")
        return tensor

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.Tensor, "to", move)
    return calls


@pytest.mark.parametrize("workers", [0, 2])
def test_cuda_is_called_by_the_loop_alone_as_it_takes_a_batch_and_on_the_right_device(ds, workers, cuda_calls):
    batches = []
    for batch in rio.Loader(ds.threads(2), "cuda:3", workers, keep_on_cpu=["x_length"]):
        assert cuda_calls == [(name, threading.current_thread(), 3) for name in ("pin", "copy", "pin", "copy")]
        cuda_calls.clear()
        batches.append(batch)
    assert plain(batches) == plain(list(rio.Loader(ds)))


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_only_plain_tensors_are_pinned(ds, cuda_calls):
    check_odd_tensors(next(iter(rio.Loader(ds.map(odd_tensors), "cuda:3"))))
    assert [name for name, *_ in cuda_calls].count("pin") == 9


@gpu
@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_odd_tensors_arrive(ds):
    batch = next(iter(rio.Loader(ds.map(odd_tensors), "cuda")))
    check_odd_tensors(batch)
    assert all(tensor.is_cuda for tensor in [*batch["odd"], batch["sparse"]])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("default", ["meta", pytest.param("cuda", marks=gpu)])
@pytest.mark.usefixtures("forking")
def test_another_default_device_changes_nothing(tmp_path, default, workers):
    records = numbered(tmp_path, [300]).map(lambda record: record)
    ds = records.shuffle(seed=0).batch(64).map(lambda batch: {**batch, "array": batch["id"].numpy()})
    device = "cuda" if default == "cuda" else "cpu"
    expected = plain(list(rio.Loader(ds, device)))
    torch.set_default_device(default)
    try:
        found, first = list(rio.Loader(ds, device, workers)), records.indexed()[0]
        assert torch.empty(0).device.type == default
    finally:
        torch.set_default_device(None)
    assert (plain(found), first["id"]) == (expected, 0)


@gpu
def test_a_graph_is_captured_while_threads_read_ahead(ds):
    fixed, graph, sums = torch.zeros(64, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph(), []
    fixed.sum()
    for step, batch in enumerate(itertools.islice(rio.Loader(ds.threads(2), "cuda"), 70)):
        if step == 2:
            with torch.cuda.graph(graph):
                threading.Event().wait(0.2)
                total = fixed.sum()
        if step >= 2:
            fixed.copy_(batch["id"])
            graph.replay()
            sums.append(total.item() - batch["id"].sum().item())
    assert sums == [0] * 68


@gpu
def test_more_passes_reserve_no_more_memory(ds):
    reserved = []
    for _ in range(12):
        collections.deque(rio.Loader(ds, "cuda"), 0)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_no_context_is_made_on_another_gpu(tmp_path):
    with rio.TFRecordWriter(tmp_path / "data") as writer:
        writer.write_batch({"id": list(range(5000))})
    code = (
        "import sys, torch, torchrec_io as rio\n"
        "list(rio.Loader(rio.TFRecordDataset(sys.argv[1]).batch(8), 'cuda:1'))\n"
        "print([torch._C._cuda_hasPrimaryContext(device) for device in (0, 1)])"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "data"], text=True) == "[False, True]\n"
