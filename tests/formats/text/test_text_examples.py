import runpy

import pytest
from support import ROOT, torchrun


@pytest.mark.slow
def test_speech_to_text_learns_under_ddp():
    losses = torchrun(2, ROOT / "examples" / "speech_to_text.py").stdout.partition("loss by epoch:")[2].split()
    assert float(losses[-1]) < float(losses[0]) / 4


def test_translation_learns(capsys):
    runpy.run_path(str(ROOT / "examples" / "translation.py"), run_name="__main__")
    assert capsys.readouterr().out == "three one two -> drei eins zwei\n"
