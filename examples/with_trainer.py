"""The Hugging Face Trainer, through a subclass that leaves order, batches and ranks to the dataset.

python examples/with_trainer.py $(python examples/sentiment.py)
"""

from __future__ import annotations

import sys

from sentiment import Model
from transformers import TrainingArguments

import torchrec_io as rio


def main(folder: str) -> None:
    ds = rio.TFRecordDataset(folder)
    arguments = TrainingArguments(
        "trainer_output",
        num_train_epochs=2,
        learning_rate=0.01,
        save_strategy="no",
        report_to=[],
    )
    rio.huggingface.Trainer(Model(), arguments, train_dataset=ds.shuffle().batch(32)).train()


if __name__ == "__main__":
    main(sys.argv[1])
