"""The Hugging Face `Trainer`, for datasets that pack, mix, stream and split themselves."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch
import transformers
from transformers.trainer_callback import ExportableState

from ._compat import trainer as internals
from ._compat.stack import is_peek
from .columns.labels import IGNORED
from .dataset.base import Dataset
from .loader import Loader
from .runtime.starting import share_of

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, which gives each rank its own share of our datasets and resumes them by seeking.

    It takes the same arguments. Order and batches are the dataset's own, so shuffle it. One that is not batched gets
    `per_device_train_batch_size`. Checkpoints hold the position in the data. Other datasets are treated as usual.

    Attributes:
        strict_resume: False lets the batch size or a mix differ from the checkpoint's, as in `Loader.load_state_dict`.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1))
        >>> rows = ds.shuffle().chunk("ids", 4, eos=0, labels=True).batch(2)
        >>> trainer = rio.huggingface.Trainer(model, TrainingArguments("out", report_to=[]), train_dataset=rows)
        >>> len(trainer.get_train_dataloader())  # then trainer.train()
        2
    """

    strict_resume = True
    _sums: torch.Tensor | None = None  # During an evaluation, this rank's summed loss and its count of labels.

    def get_train_dataloader(self) -> Any:
        """The batches of this rank."""
        dataset = self.train_dataset
        if not isinstance(dataset, Dataset):
            return super().get_train_dataloader()
        if dataset._pipeline.tail == "uneven":
            raise ValueError("the Trainer's ranks take every step together, so it cannot use shard(tail='uneven')")
        if not any(isinstance(callback, TorchrecIoPosition) for callback in self.callback_handler.callbacks):
            self.add_callback(TorchrecIoPosition)
        return _Feed(self._loader(dataset, internals.train_batch_size(self)), self.strict_resume)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Our datasets are at the checkpoint's position already."""
        if isinstance(dataloader, _Feed):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """The batches of this rank, in which no token counts twice."""
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[given] if isinstance(given, str) else given  # type: ignore[index]
        return (
            self.get_test_dataloader(dataset)
            if isinstance(dataset, Dataset)
            else super().get_eval_dataloader(eval_dataset)
        )

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """The batches of this rank, in which no token counts twice."""
        if not isinstance(test_dataset, Dataset):
            return super().get_test_dataloader(test_dataset)
        pipeline = test_dataset._pipeline
        if pipeline.settings.laps is None:
            raise ValueError("a dataset for evaluation must end, so it cannot be a stream() or an endless repeat()")
        if _has_labels(test_dataset):
            test_dataset = test_dataset.shard(tail="mask")
        elif not test_dataset._stages():
            return super().get_test_dataloader(test_dataset.indexed())
        elif share_of(pipeline).world > 1:
            raise ValueError(
                "to evaluate on several ranks, give the Trainer a dataset that is neither shuffled nor batched, or "
                "rows from pack() or chunk() with labels=True"
            )
        loader = self._loader(test_dataset, self.args.eval_batch_size)
        loader.set_epoch(0)  # Every evaluation is of the same rows.
        return loader

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """For rows with `labels=True`, the loss is the mean over all tokens, not that of the batches' means."""
        is_ours = isinstance(dataloader, Loader) and _has_labels(dataloader.dataset)
        is_loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        if is_ours and self.args.world_size > 1 and not is_loss_only:
            raise ValueError(
                "the ranks' last batches of packed rows differ in size, so the Trainer cannot gather predictions. Pass "
                "prediction_loss_only=True, or for compute_metrics evaluate records that are not packed."
            )
        self._sums = torch.zeros(2, device=self.args.device) if is_ours else None
        try:
            with internals.still_to_prepare(self):
                found = super().evaluation_loop(
                    dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
                )
            if self._sums is not None and found.metrics is not None:
                loss, count = self.accelerator.reduce(self._sums, "sum")
                found.metrics[f"{metric_key_prefix}_loss"] = float(loss / count)
        finally:
            self._sums = None
        return found

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        """As the base class's."""
        found = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        if self._sums is not None and found[0] is not None:
            count = (inputs["labels"] != IGNORED).sum().to(self._sums)
            divisor = self.accelerator.reduce(count, "mean") if internals.shares_token_counts(self) else count
            if count:
                self._sums += torch.stack([found[0] * divisor, count])
        return found

    def _loader(self, dataset: Dataset, size: int) -> Loader:
        pipeline, model = dataset._pipeline, self.accelerator.unwrap_model(self.model)
        if not pipeline.rank and internals.splits_the_model(self):
            raise ValueError("some ranks share one model, so name those that split the data: dataset.shard(mesh['dp'])")
        if self.args.n_gpu > 1 and pipeline.settings.packing:
            raise ValueError("DataParallel cannot split packed batches; start a process for each GPU with torchrun")
        if pipeline.settings.packing and not pipeline.maps:
            _check_model(model, _has_labels(dataset))
        if pipeline.has_records:
            dataset = dataset.batch(size, self.args.dataloader_drop_last, collate_fn=internals.collator(self))
        elif not pipeline.collate:
            dataset = dataset.batch(size, self.args.dataloader_drop_last)
        if not pipeline.has_records and not _has_labels(dataset) and self.args.remove_unused_columns:
            dataset = dataset.map(_Only(internals.argument_names(self)))
        context = self.args.dataloader_multiprocessing_context
        return Loader(dataset, self.args.device, self.args.dataloader_num_workers, multiprocessing_context=context)


def _has_labels(dataset: Dataset) -> bool:
    return bool((packing := dataset._pipeline.settings.packing) and packing.labels)


def _check_model(model: Any, has_labels: bool) -> None:
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # Of PEFT.
    if not isinstance(model, transformers.PreTrainedModel):
        return
    if not has_labels:
        raise ValueError("the model would attend across packed sequences; pass labels=True to pack() or chunk()")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise ValueError(
            f"{type(model).__name__} takes no position_ids, so it cannot keep packed sequences apart; use "
            "batch(max_tokens=...), or leave batches to the Trainer"
        )


class _Only:
    """Drops the keys of a batch that the model does not name."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __call__(self, batch: Any) -> Any:
        return {name: batch[name] for name in batch if name in self._names} if isinstance(batch, Mapping) else batch


class _Feed:
    """A loader's passes end to end, cut into epochs as long as the first.

    The Trainer counts on equal epochs, and would cut a longer pass of a mix short.
    """

    def __init__(self, loader: Loader, is_strict: bool) -> None:
        self.loader, self.is_strict = loader, is_strict
        self._length = None if loader.dataset._pipeline.settings.laps is None else len(loader)
        self._batches = _without_end(loader)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("a dataset without end has no len()")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader) if is_peek() else itertools.islice(self._batches, self._length)

    def close(self) -> None:
        self._batches.close()


def _without_end(loader: Loader) -> Generator[Any, None, None]:
    empty = 0
    while empty < 2:  # A position at the end of a pass gives one that is empty.
        empty += 1
        for batch in loader:
            empty = 0
            yield batch


class TorchrecIoPosition(transformers.TrainerCallback, ExportableState):
    """Keeps the position in `trainer_state.json`, under this class's name."""

    _feed: _Feed | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        feed = self._feed = given["train_dataloader"] if isinstance(given["train_dataloader"], _Feed) else None
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {}).get("position")
        if feed is None or not state.global_step:
            return
        if args.ignore_data_skip:
            feed.loader.set_epoch(int(state.epoch or 0))
        elif saved:
            feed.loader.load_state_dict(saved, feed.is_strict)
        else:
            raise ValueError(
                "the checkpoint has no position in the data, since another Trainer wrote it. Pass "
                "ignore_data_skip=True to begin its epoch again."
            )

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._feed is not None:
            self._feed.close()
        self._feed = None

    def state(self) -> dict[str, Any]:
        return {
            "args": {},
            "attributes": {},
            "position": None if self._feed is None else self._feed.loader.state_dict(),
        }
