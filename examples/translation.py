"""Translation from parallel text files, in batches with a budget of tokens on each side. The data is generated.

python examples/translation.py
"""

from __future__ import annotations

import functools
import random
import tempfile
from pathlib import Path

import torch
from torch import nn

import torchrec_io as rio

GERMAN = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf", "twelve": "zwölf"}


def write_corpus(folder: Path, count: int = 2000) -> None:
    """The two sides are cut into files differently, and a few lines are empty."""
    rng = random.Random(0)
    english = [rng.choices(list(GERMAN), k=rng.randrange(6)) for _ in range(count)]
    german = [[GERMAN[word] for word in words] for words in english]
    for name, sentences in {"a.en": english[:700], "b.en": english[700:], "all.de": german}.items():
        (folder / name).write_text("".join(" ".join(words) + "\n" for words in sentences), "utf-8")


def encode(vocabulary: rio.Vocabulary, record: dict) -> dict:
    return {
        "source": vocabulary.encode(record["source"], eos=True),
        "target": vocabulary.encode(record["target"], bos=True, eos=True),
    }


class Translator(nn.Module):
    def __init__(self, tokens: int, width: int = 32, longest: int = 16) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(tokens, width), nn.Embedding(longest, width)
        self.decoder = nn.TransformerDecoderLayer(width, 2, 2 * width, dropout=0, batch_first=True)
        self.output = nn.Linear(width, tokens)

    def forward(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        memory, queries = (self.tokens(ids) + self.positions.weight[: ids.shape[1]] for ids in (source, target))
        future = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return self.output(self.decoder(queries, memory, future, memory_key_padding_mask=source == 0))


@torch.no_grad()
def translate(model: Translator, vocabulary: rio.Vocabulary, text: str) -> str:
    source, ids = torch.from_numpy(vocabulary.encode(text, eos=True))[None], [vocabulary["<s>"]]
    while len(ids) < 16 and (best := int(model(source, torch.tensor([ids]))[0, -1].argmax())) != vocabulary["</s>"]:
        ids.append(best)
    return " ".join(vocabulary.decode(ids[1:]))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_corpus(Path(name))
        pairs = rio.zip(
            rio.TextLineDataset(f"{name}/*.en").rename({"text": "source"}),
            rio.TextLineDataset(f"{name}/*.de").rename({"text": "target"}),
        )
        vocabulary = rio.Vocabulary.from_dataset(pairs, ["source", "target"])  # <pad> is 0.
        ds = pairs.map(functools.partial(encode, vocabulary)).filter_length("source", min=2, max=15)
        ds = ds.shuffle().batch(max_tokens={"source": 256, "target": 256})

        torch.manual_seed(0)
        model = Translator(len(vocabulary))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for batch in ds.repeat(4):
            scores = model(batch["source"], batch["target"][:, :-1])
            loss = nn.functional.cross_entropy(scores.transpose(1, 2), batch["target"][:, 1:], ignore_index=0)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print("three one two ->", translate(model, vocabulary, "three one two"))


if __name__ == "__main__":
    main()
