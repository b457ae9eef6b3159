"""The text, the tokenizer and the batches that both contenders use."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

MODEL = "google-bert/bert-base-uncased"
LINES, FILES, BATCH = 32_000, 4, 64
NAMES = ("input_ids", "token_type_ids", "attention_mask")


def write(folder: Path) -> None:
    """Lines of 8 to 100 of the tokenizer's words, drawn by Zipf's law. One in twenty is two words run together."""
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(MODEL), np.random.default_rng(0)
    tokenizer.save_pretrained(folder / "tokenizer")
    vocabulary = sorted(tokenizer.get_vocab().items(), key=lambda item: item[1])
    words = np.array([word for word, _ in vocabulary if word.isascii() and word.isalpha() and len(word) > 1], object)
    weights = 1 / np.arange(1, len(words) + 1)
    for file in range(FILES):
        lengths = rng.integers(8, 101, LINES // FILES)
        drawn = rng.choice(words, lengths.sum(), p=weights / weights.sum())
        drawn[::20] += rng.choice(words, len(drawn[::20]))
        lines = (" ".join(line).capitalize() + ".\n" for line in np.split(drawn, lengths.cumsum()[:-1]))
        (folder / f"text-{file}.txt").write_text("".join(lines))


def files(folder: str) -> list[str]:
    return sorted(map(str, Path(folder).glob("text-*.txt")))


def tokenizing(folder: str) -> Any:
    """The function for a batched map."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(Path(folder, "tokenizer"))
    return lambda rows: tokenizer(rows["text"], truncation=True)


def tally(batch: Any) -> tuple[int, float]:
    """Padding is 0 in all three."""
    return len(batch["input_ids"]), sum(float(batch[name].sum()) for name in NAMES)
