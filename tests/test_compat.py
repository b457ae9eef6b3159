"""What we rely on in other libraries' internals is still there, and reading stays right where it is not."""

import ast

import numpy as np
import pytest
import torch
from support import ROOT, all_ids, numbered
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.collate import default_collate_fn_map
from torchdata.stateful_dataloader import StatefulDataLoader

import torchrec_io as rio
from torchrec_io._compat import dataloader, stack
from torchrec_io.runtime import working

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")


class Witness(IterableDataset):
    def __iter__(self):
        is_direct = dataloader.calling_fetcher(self, 1) is not None
        yield_size = (dataloader.loader_batch_size() for _ in range(1))
        return ((is_direct, size, dataloader.worker_fetcher() is not None, bool(working.launch)) for size in yield_size)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_loaders_are_recognised(kind):
    loader = kind(Witness(), 3, collate_fn=list, num_workers=1, multiprocessing_context="fork")
    assert list(loader) == [[(True, 3, True, True)]]
    assert dataloader.shows_batch_size() and dataloader.has_stock_collation()
    iterator = iter(loader)
    dataloader.end_workers(iterator)
    assert not iterator._workers[0].is_alive()


def test_only_next_of_iter_is_a_peek():
    def witness():
        yield stack.is_peek()

    kept = iter(witness())
    assert [next(iter(witness())), next(iter(witness()), None), next(kept), *witness()] == [True, True, False, False]


def test_accelerates_loaders_are_recognised():
    from accelerate.data_loader import prepare_data_loader

    class Told(IterableDataset):
        def __iter__(self):
            yield stack.is_under_accelerate()

    assert [*DataLoader(Told()), *prepare_data_loader(DataLoader(Told()), dispatch_batches=False)] == [False, True]


@pytest.mark.parametrize("renamed", ["_FETCHER", "_LOADERS", "worker loop"])
def test_a_loader_that_is_not_recognised_still_gives_each_record_once(tmp_path, monkeypatch, renamed):
    if renamed == "worker loop":
        monkeypatch.setattr(dataloader, "is_worker_loop", lambda frame: False)
    else:
        monkeypatch.setattr(dataloader, renamed, "renamed" if renamed == "_FETCHER" else ())
    monkeypatch.setattr(dataloader, "shows_batch_size", dataloader.shows_batch_size.__wrapped__)
    ds = numbered(tmp_path, 50).shuffle(seed=1)
    loader = DataLoader(ds, 8, collate_fn=rio.pad_collate, num_workers=3, multiprocessing_context="fork")
    passes = [list(loader) for _ in range(2)]
    assert [(len(batches), sorted(all_ids(batches))) for batches in passes] == [(len(loader), list(range(50)))] * 2
    assert all_ids(passes[0]) != all_ids(passes[1])


def test_a_changed_default_collation_is_honoured(tmp_path, monkeypatch):
    ds = rio.TFRecordDataset(numbered(tmp_path, 4) and tmp_path, ["id"])
    assert isinstance(next(iter(DataLoader(ds, 2)))["id"], torch.Tensor)
    monkeypatch.setitem(default_collate_fn_map, np.int64, lambda batch, collate_fn_map: sum(batch))
    assert list(DataLoader(ds, 2)) == list(DataLoader(ds.indexed(), 2)) == [{"id": 1}, {"id": 5}]


def test_no_other_module_imports_a_private_name():
    found = []
    for path in (ROOT / "torchrec_io").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.parent.name not in ("_compat", "_native") else ():
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                names = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
                found += [
                    (path.name, name) for name in names if "._" in name or name.startswith(("numba.core", "llvm"))
                ]
    assert found == []
