"""A `LightningDataModule` over our datasets."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING, Any

import torch

from .dataset.base import Dataset
from .loader import Loader
from .plan.position import Position
from .runtime.ranks import live_rank
from .runtime.starting import share_of

# Lightning comes as two packages, and a Trainer takes only the classes of its own.
_IS_OLD_NAME = "lightning.pytorch" not in sys.modules and (
    "pytorch_lightning" in sys.modules or not importlib.util.find_spec("lightning")
)
if TYPE_CHECKING or not _IS_OLD_NAME:
    from lightning.pytorch import LightningDataModule
else:
    from pytorch_lightning import LightningDataModule

__all__ = ["DataModule"]


class DataModule(LightningDataModule):
    """Gives Lightning each record once an epoch, resumes from its checkpoints exactly, and keeps metrics exact.

    Data is split among the strategy's data-parallel ranks. Evaluation repeats no record to even them out, and
    `self.log(..., sync_dist=True, batch_size=n)` gives the mean over all records.

    Args:
        train, validation, test: batched datasets, or for the last two also lists of them.
        num_workers, multiprocessing_context: as for `Loader`.

    Example:
        >>> data = rio.lightning.DataModule(ds.shuffle().batch(2), ds.batch(3))  # for trainer.fit(model, data)
        >>> len(data.train_dataloader()), len(data.val_dataloader())
        (3, 2)
    """

    def __init__(
        self,
        train: Dataset | None,
        validation: Dataset | Sequence[Dataset] | None = None,
        test: Dataset | Sequence[Dataset] | None = None,
        *,
        num_workers: int = 0,
        multiprocessing_context: str | BaseContext | None = None,
    ) -> None:
        super().__init__()
        self._datasets = {"train": train, "validation": validation, "test": test}
        for name, given in self._datasets.items():
            for dataset in given if isinstance(given, Sequence) and name != "train" else [given] * (given is not None):
                if not isinstance(dataset, Dataset):
                    raise TypeError(f"{name} must be a torchrec_io dataset, not {type(dataset).__name__}")
        self._options: dict[str, Any] = {"num_workers": num_workers, "multiprocessing_context": multiprocessing_context}
        self._train: Loader | None = None

    def train_dataloader(self) -> Loader:
        dataset = self._datasets["train"]
        if not isinstance(dataset, Dataset):
            raise ValueError("this DataModule was given no `train`")
        sharded = self._sharded(dataset)
        if self._train is None or self._train.dataset._pipeline.rank != sharded._pipeline.rank:
            self._train = Loader(sharded, **self._options)
        return self._train

    def val_dataloader(self) -> Loader | list[Loader]:
        return self._evaluation("validation")

    def test_dataloader(self) -> Loader | list[Loader]:
        return self._evaluation("test")

    def state_dict(self) -> dict[str, Any]:
        # Lightning has a place for a loader's state, but does not restore it once `estimated_stepping_batches` is read.
        return {"train": self._train.state_dict()} if self._train is not None else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "train" in state_dict and (self.trainer is None or self.trainer.state.fn == "fit"):
            self.train_dataloader().load_state_dict(state_dict["train"])

    def _evaluation(self, name: str) -> Loader | list[Loader]:
        given = self._datasets[name] or []
        if isinstance(given, Dataset):
            return Loader(_without_repeats(self._sharded(given)), **self._options)
        return [Loader(_without_repeats(self._sharded(dataset)), **self._options) for dataset in given]

    def _sharded(self, dataset: Dataset) -> Dataset:
        if self.trainer is None:
            return dataset
        strategy = self.trainer.strategy
        if getattr(strategy.reduce, "func", None) is not _reduce_exactly:
            strategy.reduce = functools.partial(_reduce_exactly, strategy.reduce)  # type: ignore[method-assign]
        found = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        place = found["rank"], found["num_replicas"]
        # The process group's own ranks are left to the dataset, which then compares what they read.
        return dataset if dataset._pipeline.rank or place == live_rank() else dataset.shard(*place)


def _without_repeats(dataset: Dataset) -> Dataset:
    """Evaluation needs no step to be taken together, except that Lightning skips it on a rank with no batch."""
    pipeline = dataset._pipeline
    world = share_of(pipeline).world
    poorest = share_of(pipeline)._replace(rank=world - 1, tail="uneven")
    is_possible = pipeline.tail == "repeat" and pipeline.plan.length(poorest, Position())
    return dataset.shard(tail="uneven") if is_possible else dataset


def _reduce_exactly(reduce: Callable[..., Any], value: Any, *arguments: Any, **options: Any) -> Any:
    """Lightning divides a logged sum by the ranks' mean count of records, and would round that count down."""
    is_count = isinstance(value, torch.Tensor) and value.dtype == torch.int64 and not value.ndim
    if is_count and str(options.get("reduce_op")).lower() in ("mean", "avg"):
        value = value.to(torch.get_default_dtype())
    return reduce(value, *arguments, **options)
