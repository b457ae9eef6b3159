"""Documents of about 700 tokens, as in C4, and shards that each hold one class."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import numpy as np

import torchrec_io as rio
from torchrec_io.formats.tfrecord.source import TFRecordSource
from torchrec_io.storage import saved

from ..harness import DATA, generated

SETS, DOCUMENTS = 25, 48_000
HUGE_FILES, JOINED = 1024, 8
CLASSES, IN_A_CLASS = 1024, 512


def documents() -> Path:
    """`SETS` files, which serve as one dataset or as one each."""

    def write(folder: Path) -> None:
        rng = np.random.default_rng(0)
        with rio.TFRecordWriter(folder / "d", shards=SETS) as writer:
            for _ in range(SETS * 4):
                lengths = rng.lognormal(6.3, 0.72, DOCUMENTS // 4).astype(int).clip(8, 2048)
                writer.write_batch({"ids": np.split(rng.integers(0, 32000, lengths.sum()), lengths.cumsum()[:-1])})
        rio.TFRecordDataset(folder).save_index()

    return generated("documents", write)


def huge() -> Path:
    """About 400 million records in links to one file, with a saved index of them all."""
    folder = DATA / "documents_huge"
    if not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with open(one := folder / ".one", "wb") as out:
            for path in sorted(documents().glob("d-*"))[:JOINED]:
                out.write(path.read_bytes())
        for number in range(HUGE_FILES):
            os.link(one, folder / f"d-{number:05}-of-{HUGE_FILES:05}")
        first = TFRecordSource.open(next(folder.glob("d-00000-*")).as_posix().split())
        first.save_index(small := DATA / "documents_huge.index")
        (entry,) = TFRecordSource.open([first.files[0].path], index=small).saved_entries().values()
        every = TFRecordSource.open(f"{folder}/d@{HUGE_FILES}")
        saved.save(every.saved_keys[0], dict.fromkeys(every.files, entry), None)
        (folder / "done").touch()
    return folder


def sorted_by_class(compression: str | None) -> Path:
    def write(folder: Path) -> None:
        for label in range(CLASSES):
            with rio.TFRecordWriter(folder / f"c-{label:05}-of-{CLASSES:05}", compression=compression) as writer:
                writer.write_batch({"label": np.full(IN_A_CLASS, 1000 + label)})
        rio.TFRecordDataset(folder).save_index()

    return generated(f"classes_{compression or 'plain'}", write)
