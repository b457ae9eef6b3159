"""The Hugging Face Trainer samples, shards and resumes by index, so it gets `indexed()`.

python examples/with_trainer.py $(python examples/sentiment.py)
"""

from __future__ import annotations

import sys

from sentiment import Model
from transformers import Trainer, TrainingArguments

import torchrec_io as rio


def main(folder: str) -> None:
    ds = rio.TFRecordDataset(folder)
    arguments = TrainingArguments(
        "trainer_output",
        num_train_epochs=2,
        per_device_train_batch_size=32,
        learning_rate=0.01,
        save_strategy="no",
        report_to=[],
    )
    Trainer(Model(), arguments, data_collator=rio.PadCollate(ds.features), train_dataset=ds.indexed()).train()


if __name__ == "__main__":
    main(sys.argv[1])
