"""Our contenders."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from typing import Any

from torchrec_io import TextLineDataset

from .. import interfaces
from ..job import Job
from .workloads import BATCH, files, tally, tokenizing


def write(folder: str, scratch: str, workers: int = 0) -> Job:
    os.environ["TOKENIZERS_PARALLELISM"] = str(not workers).lower()
    text, tokenize = TextLineDataset(files(folder)), tokenizing(folder)

    def run() -> Iterator[Any]:
        yield text.map(tokenize, batched=True).cache(tempfile.mkdtemp(dir=scratch), num_workers=workers)

    return Job(run, lambda tokens: (tokens.num_records, sum(tally(batch)[1] for batch in tokens.batch(1024))))


def read(folder: str, scratch: str) -> Job:
    tokens = TextLineDataset(files(folder)).map(tokenizing(folder), batched=True).cache(f"{scratch}/ours")
    loader = interfaces.loader(tokens, BATCH)
    return Job(lambda: loader, tally)
