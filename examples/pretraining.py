"""Pretrains a small GPT-2 on text files with a document in each line. Run it again, and it resumes.

torchrun --nproc-per-node 2 examples/pretraining.py openai-community/gpt2 web.txt books.txt
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerBase, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import torchrec_io as rio

CONTEXT, OUTPUT = 128, Path("pretraining_output")


def data(tokenizer: PreTrainedTokenizerBase, paths: list[str]) -> tuple[rio.Dataset, rio.Dataset]:
    def tokenize(lines: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        return {"ids": tokenizer(lines["text"])["input_ids"]}

    def rows(documents: rio.Dataset) -> rio.Dataset:
        return documents.chunk("ids", CONTEXT, eos=tokenizer.eos_token_id, labels=True).batch(8)

    # The ranks share the tokenizing, and later runs find it done.
    texts = [rio.TextLineDataset(path) for path in paths]
    tokens = [text.map(tokenize, batched=True).cache(OUTPUT / f"tokens-{i}") for i, text in enumerate(texts)]
    train, validation = zip(*(documents.split([0.98, 0.02]) for documents in tokens))

    # Each file gives as many tokens as the others, however long its documents are.
    mixed = rio.mix(train, weights=[1] * len(train), by="ids", seed=0)
    return rows(mixed.repeat()), rows(rio.concat(*validation))


def main(tokenizer_name: str, paths: list[str], steps: int = 1000, width: int = 128) -> rio.huggingface.Trainer:
    arguments = TrainingArguments(
        str(OUTPUT),
        max_steps=steps,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        logging_steps=10,
        save_steps=100,
        use_cpu=not torch.accelerator.is_available(),
        report_to=[],
    )
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    train, validation = data(tokenizer, paths)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=CONTEXT, n_embd=width, n_layer=2, n_head=2)
    trainer = rio.huggingface.Trainer(GPT2LMHeadModel(config), arguments, train_dataset=train, eval_dataset=validation)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(OUTPUT))
    trainer.evaluate()
    return trainer


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
