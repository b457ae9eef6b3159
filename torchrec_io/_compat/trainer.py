"""What the Hugging Face Trainer knows and has no public name for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


def train_batch_size(trainer: Any) -> int:
    """`auto_find_batch_size` lowers this one."""
    return trainer._train_batch_size


def collator(trainer: Any) -> Any:
    """The Trainer's `data_collator`, which first drops what the model does not name."""
    return trainer._get_collator_with_removed_columns(trainer.data_collator)


def argument_names(trainer: Any) -> list[str]:
    trainer._set_signature_columns_if_needed()
    return trainer._signature_columns


@contextlib.contextmanager
def still_to_prepare(trainer: Any) -> Iterator[None]:
    """An evaluation marks the model as prepared, so a later `train` would leave out DDP and the ranks drift apart."""
    model = trainer.model
    is_new = not getattr(model, "_is_accelerate_prepared", False) and not trainer.is_in_train
    try:
        yield
    finally:
        if is_new and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
            model._is_accelerate_prepared = False


def splits_the_model(trainer: Any) -> bool:
    """Whether several ranks take the same batch."""
    return trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1


def shares_token_counts(trainer: Any) -> bool:
    """Whether a rank's loss is its sum over the ranks' mean count of labels, and not over its own."""
    return trainer.args.average_tokens_across_devices and bool(
        trainer.model_accepts_loss_kwargs or trainer.compute_loss_func
    )
