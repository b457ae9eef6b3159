"""Speech to text with CTC, from a Kaldi archive and its transcripts, under DDP. The data is generated.

python examples/speech_to_text.py
torchrun --nproc-per-node 2 examples/speech_to_text.py
"""

from __future__ import annotations

import functools
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import torchrec_io as rio

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
DEPTH = 13


def write_kaldi_files(folder: Path, count: int = 400) -> None:
    """Each word sounds like its own vector for a few frames, and a pause follows it."""
    rng = np.random.default_rng(0)
    sounds, transcripts = np.eye(len(WORDS) + 1, DEPTH), []
    with open(folder / "feats.ark", "w") as ark:
        for number in range(count):
            words = rng.integers(0, len(WORDS), rng.integers(1, 9))
            frames = sounds[[sound for word in words for sound in [word] * rng.integers(2, 5) + [-1]]]
            rows = "\n".join(" ".join(f"{x:.3f}" for x in row) for row in rng.normal(frames, 0.1).tolist())
            print(f"utt{number}  [\n{rows} ]", file=ark)
            transcripts.append(f"utt{number} {' '.join(WORDS[word] for word in words)}\n")
    (folder / "text").write_text("".join(sorted(transcripts)))


def encode(vocabulary: rio.Vocabulary, record: dict) -> dict:
    return {"ids": vocabulary.encode(record["text"])}


def train(folder: Path, device: str, epochs: int = 4) -> list[float]:
    transcripts = rio.TextLineDataset(folder / "train.txt")
    vocabulary = rio.Vocabulary.from_dataset(transcripts, specials=["<blank>", "<unk>"])
    speech = rio.SequenceRecordDataset(folder / "train.records")
    ds = rio.zip(speech, transcripts.map(functools.partial(encode, vocabulary)))
    ds = ds.filter_length("tensor", min=1, max=30).shuffle().batch(max_tokens=300, by="tensor")

    torch.manual_seed(0)
    layers = nn.Conv1d(DEPTH, 64, 3, padding=1), nn.ReLU(), nn.Conv1d(64, len(vocabulary), 1), nn.LogSoftmax(1)
    model: nn.Module = nn.Sequential(*layers).to(device)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, loader, means = torch.optim.Adam(model.parameters(), 0.02), rio.Loader(ds, device), []
    for _ in range(epochs):
        total = 0.0
        for batch in loader:  # Every rank gets the same number of batches.
            scores = model(batch["tensor"].transpose(1, 2)).permute(2, 0, 1)
            loss = nn.functional.ctc_loss(scores, batch["ids"], batch["length"], batch["ids_length"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        means.append(total / len(loader))
    return means


def main() -> None:
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    if "RANK" in os.environ:
        dist.init_process_group("gloo" if device == "cpu" else "nccl")
    # Each rank makes its own copy here. Real data is converted once, before training.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_kaldi_files(folder)
        rio.convert.ark_to_records(folder / "feats.ark", folder / "train", txt=folder / "text")
        losses = train(folder, device)
    if os.environ.get("RANK", "0") == "0":
        print("loss by epoch:", *(f"{loss:.3f}" for loss in losses))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
