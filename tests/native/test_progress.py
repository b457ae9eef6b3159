"""A bar shows for slow work, but not for the time that kernels take to compile."""

import time

from torchrec_io._native import jit
from torchrec_io._support import progress


def test_compiling_does_not_make_a_bar_show(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.3)

    def compile_slowly(fn, signature):
        time.sleep(0.4)
        bar.update()  # As another thread might.
        time.sleep(0.4)
        return fn

    with progress.progress_bar("Indexing", 9, "B") as bar:
        jit._Code(lambda: None, compile_slowly).get()
        bar.update()
        assert capsys.readouterr().err == ""
        time.sleep(0.4)
        bar.update()
        assert "3.00/9.00" in capsys.readouterr().err
