"""The documents and the batches that both contenders use."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

DOCUMENTS, SETS, ROW, BATCH = 60_000, 3, 2048, 8


def write(folder: Path) -> None:
    """Three sets with median lengths of 100, 250 and 500 tokens, as TFRecord files and as one flat array."""
    from torchrec_io import TFRecordWriter

    rng, tokens, lengths = np.random.default_rng(0), [], []
    for number, median in enumerate((100, 250, 500)):
        lengths.append(rng.lognormal(np.log(median), 0.8, DOCUMENTS // SETS).astype(int).clip(4, ROW))
        tokens.append(rng.integers(1, 50_000, lengths[-1].sum()))
        with TFRecordWriter(folder / f"set-{number}.tfrecord") as writer:
            writer.write_batch({"ids": np.split(tokens[-1], lengths[-1].cumsum()[:-1])})
    np.save(folder / "tokens.npy", np.concatenate(tokens).astype(np.int32))
    np.save(folder / "offsets.npy", np.r_[0, np.concatenate(lengths).cumsum()])


def tally(batch: Any) -> tuple[int, float]:
    """The tokens, which are never 0, stand for records, so that rates are in tokens a second."""
    ids = np.asarray(batch["ids"] if "ids" in batch else batch["input_ids"])
    return int(np.count_nonzero(ids)), float(ids.sum(dtype=np.int64))
