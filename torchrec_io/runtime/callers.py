"""What the call stack shows of whoever is iterating. Torch, Accelerate and Lightning tell us no other way."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import FrameType

FETCHER = "torch.utils.data._utils.fetch"


def _frames(module: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back


def loader_batch_size() -> int:
    """The size of the batch that a DataLoader is collecting, or 1.

    Workers that take turns in runs of this size make the same batches as one process, and as many as `len` says.
    """
    for frame in _frames(FETCHER):
        index = frame.f_locals.get("possibly_batched_index")
        return len(index) if isinstance(index, list) else 1
    return 1


def is_lightning_saving() -> bool:
    return any(any(_frames(f"{name}.utilities.combined_loader")) for name in ("lightning.pytorch", "pytorch_lightning"))


def refuse_second_sharding(find_world: Callable[[], int]) -> None:
    """Accelerate keeps one rank's part of whatever it is given, and each of our ranks has only its part already."""
    for frame in _frames("accelerate.data_loader"):
        kinds = {kind.__name__ for kind in type(frame.f_locals.get("self")).__mro__}
        if kinds & {"DataLoaderDispatcher", "IterableDatasetShard"} and (world := find_world()) > 1:
            raise RuntimeError(
                f"Accelerate is sharding a dataset that shards itself, so training would see 1/{world} of the data. "
                "Use torchrec_io.Loader(dataset) in place of the DataLoader. For the Hugging Face Trainer, pass "
                "dataset.indexed() and data_collator=torchrec_io.pad_collate."
            )
