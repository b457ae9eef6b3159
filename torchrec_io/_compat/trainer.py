"""What the Hugging Face Trainer knows and has no public name for."""

from __future__ import annotations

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


def splits_the_model(trainer: Any) -> bool:
    """Whether several ranks take the same batch."""
    return trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1


def shares_token_counts(trainer: Any) -> bool:
    """Whether a rank's loss is its sum over the ranks' mean count of labels, and not over its own."""
    return trainer.args.average_tokens_across_devices and bool(
        trainer.model_accepts_loss_kwargs or trainer.compute_loss_func
    )
