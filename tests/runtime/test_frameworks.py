"""Real ranks under torchrun, on gloo."""

import json
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ROOT, torchrun, write_numbered

import torchrec_io as rio

SCRIPT = ROOT / "tests/runtime/on_ranks.py"


@pytest.fixture
def folder(tmp_path):
    write_numbered(tmp_path / "numbered", [50])
    runpy.run_path(ROOT / "examples/sentiment.py")["write_data"](600, tmp_path / "sentiment")
    return tmp_path


def write_for_language_models(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    rng = np.random.default_rng(0)
    documents = [rng.integers(1, 40, 4 + i * 5 % 14) for i in range(70)]
    masks = [(np.arange(len(ids)) >= i % 4).astype(np.int64) for i, ids in enumerate(documents)]
    with rio.TFRecordWriter(folder / "tokens") as writer:
        writer.write_batch({"ids": documents, "completion_mask": masks})
    for name in ("web.txt", "books.txt"):
        (folder / name).write_text("".join(" ".join(map(str, ids)) + "\n" for ids in documents * 20))
    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(40)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="0").save_pretrained(folder / "tokenizer")


@pytest.mark.parametrize(
    ("job", "world", "cases"),
    [
        ("plain", 3, 4),
        pytest.param("with_lightning", 2, 4, marks=pytest.mark.slow),
        pytest.param("with_hugging_face", 2, 5, marks=pytest.mark.slow),
    ],
)
def test_each_record_once_an_epoch_in_step_and_in_a_new_order(folder, job, world, cases):
    if job == "with_hugging_face":
        write_for_language_models(folder)
    torchrun(world, SCRIPT, job, cwd=folder)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world)]
    assert len(ranks[0]) == cases
    for case, epochs in ranks[0].items():
        for epoch in range(len(epochs)):
            assert sorted(i for rank in ranks for step in rank[case][epoch] for i in step) == list(range(50)), case
            assert len({len(rank[case][epoch]) for rank in ranks}) == 1, case
        assert case == "validation" or epochs[0] != epochs[1], case


@pytest.mark.slow
def test_ranks_that_disagree_find_out_and_the_others_are_left_alone(folder):
    write_numbered(folder / "parts", [50] * 4)
    torchrun(2, SCRIPT, "disagreeing", cwd=folder)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    named = {"seed": "same seed", "endless": "same seed", "group": "same seed", "epoch": "set_epoch"}
    named.update(dict.fromkeys(["dealt", "reversed", "missing"], "same files in the same order"))
    assert len(ranks[0]) == 44
    for case, own in ranks[0].items():
        name, both = case.partition("/")[2], [own, ranks[1][case]]
        if case == "short/seed":  # A rank that is between two short passes cannot raise.
            assert any(str(told).startswith("error") and named[name] in told for told in both)
        elif name in named:
            assert all(str(told).startswith("error") and named[name] in told for told in both), (case, both)
        elif name == "alone":
            assert own.startswith("warning") and "shard(0, 1)" in own
        else:
            assert sorted(both[0] + both[1]) == list(range(200)), (case, both)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(folder):
    torchrun(2, SCRIPT, "killed", "unbroken.pt", 1000, cwd=folder)
    assert "SIGKILL" in torchrun(2, SCRIPT, "killed", "broken.pt", 18, cwd=folder, check=False).stderr
    position = torch.load(folder / "broken.pt")["data"]
    assert (position["epoch"], position["step"]) == (1, 5)
    torchrun(2, SCRIPT, "killed", "broken.pt", 1000, cwd=folder)
    unbroken, resumed = (torch.load(folder / name) for name in ("unbroken.pt", "broken.pt"))
    assert unbroken["data"] == resumed["data"]
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)


@pytest.mark.slow
def test_the_demos_loss_falls():
    output = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py"], capture_output=True, text=True, check=True
    ).stdout
    losses = [float(loss) for loss in re.findall(r"4000 records on 2 ranks .* loss (\S+)", output)]
    assert len(losses) == 4
    assert losses[-1] < losses[0] / 3
