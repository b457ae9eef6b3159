"""Hugging Face's `datasets`. The text is in its Arrow files already, which is not timed."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from typing import Any

import datasets
import numpy as np
import pyarrow.compute
import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorWithPadding

from ..job import Job
from .workloads import BATCH, NAMES, files, tally, tokenizing

datasets.disable_progress_bars()


def _tokenized(text: Any, tokenize: Any, path: str, workers: int = 0) -> Any:
    return text.map(tokenize, batched=True, remove_columns="text", cache_file_name=path, num_proc=workers or None)


def write(folder: str, scratch: str, workers: int = 0) -> Job:
    os.environ["TOKENIZERS_PARALLELISM"] = str(not workers).lower()
    text, tokenize = datasets.Dataset.from_text(files(folder), cache_dir=scratch), tokenizing(folder)

    def run() -> Iterator[Any]:
        yield _tokenized(text, tokenize, f"{tempfile.mkdtemp(dir=scratch)}/tokens.arrow", workers)

    def total(tokens: Any) -> tuple[int, float]:
        return len(tokens), sum(float(pyarrow.compute.list_flatten(tokens.data[n]).to_numpy().sum()) for n in NAMES)

    return Job(run, total)


class _FromArrow(torch.utils.data.Dataset):
    """A whole batch at a time, padded from Arrow's buffers with no Python loop over the rows."""

    def __init__(self, tokens: Any) -> None:
        self._tokens = tokens.with_format("arrow")

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitems__(self, rows: list[int]) -> dict[str, torch.Tensor]:
        table, batch = self._tokens[rows], {}
        for name in NAMES:
            column = table[name].combine_chunks()
            lengths, values = column.value_lengths().to_numpy(), column.flatten().to_numpy()
            padded = np.zeros((len(rows), lengths.max()), np.int64)
            padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
            batch[name] = torch.from_numpy(padded)
        return batch


def read(folder: str, scratch: str, way: str, workers: int = 0) -> Job:
    """`way` is `"collator"`, as the documentation of `transformers` has it, or `"arrow"`."""
    text = datasets.Dataset.from_text(files(folder), cache_dir=scratch)
    tokens = _tokenized(text, tokenizing(folder), f"{scratch}/tokens.arrow")

    data, collate = {
        "collator": lambda: (tokens, DataCollatorWithPadding(AutoTokenizer.from_pretrained(f"{folder}/tokenizer"))),
        "arrow": lambda: (_FromArrow(tokens), lambda batch: batch),
    }[way]()
    loader = DataLoader(data, BATCH, True, collate_fn=collate, num_workers=workers, persistent_workers=workers > 0)
    return Job(lambda: loader, tally)
