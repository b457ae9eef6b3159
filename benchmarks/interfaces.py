"""The ways in which users read a dataset. All shuffle."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from torchrec_io import Dataset, Loader, pad_collate


def loader(ds: Dataset, size: int, interface: str = "batches", workers: int = 0) -> Any:
    make: Any = {
        "batches": lambda: DataLoader(ds.shuffle().batch(size), batch_size=None, num_workers=workers),
        "persistent": lambda: DataLoader(ds.shuffle().batch(size), None, num_workers=workers, persistent_workers=True),
        "Loader": lambda: Loader(ds.shuffle().batch(size), num_workers=workers),
        "records": lambda: DataLoader(ds.shuffle(), size, collate_fn=pad_collate, num_workers=workers),
        "indexed": lambda: DataLoader(ds.indexed(), size, shuffle=True, collate_fn=pad_collate, num_workers=workers),
        "own collate": lambda: DataLoader(ds.shuffle(), size, collate_fn=_own_collate, num_workers=workers),
        "max_tokens": lambda: DataLoader(ds.shuffle().batch(max_tokens=32768, by="ids"), batch_size=None),
    }
    return make[interface]()


def _own_collate(records: list[Any]) -> Any:
    """A user's function has to be given each record."""
    return pad_collate(records)
