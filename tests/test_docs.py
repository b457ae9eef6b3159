"""The docs' code runs, and their links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys

import pytest
from support import ROOT, torchrun

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

TUTORIAL = ROOT / "docs" / "tutorial.md"


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def run_blocks(page):
    namespace = {"__name__": "docs"}
    for number, block in enumerate(blocks(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p) and p != TUTORIAL], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(run_blocks(page)) > 2


def run_command(line):
    """The output of one of the tutorial's shell commands."""
    match shlex.split(line):
        case ["torchrun", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", *script]:
            return torchrun(int(ranks), *script).stdout
        case ["torchrec-io", *arguments]:
            command = [sys.executable, "-m", "torchrec_io.cli", *arguments]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout
        case ["rm", path]:
            os.remove(path)
            return ""
    pytest.fail(f"the tutorial has a command that this test cannot run: {line}")


def without_losses(output):
    """Their last digits depend on the processor and on torch's version."""
    return re.sub(r"loss [\d.]+", "loss", output).strip()


@pytest.mark.slow
def test_the_tutorial_runs_as_shown_and_resumes_exactly(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for script in blocks(TUTORIAL, "py"):  # Each names its file in its first line.
        (tmp_path / script.split()[1]).write_text(script)
    try:
        run_blocks(TUTORIAL)
    finally:
        sys.modules.pop("model", None)
    (statistics,) = blocks(TUTORIAL, "text")
    assert statistics in capsys.readouterr().out

    runs = []
    for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks(TUTORIAL, "console")), re.M):
        output = run_command(line)
        assert without_losses(output) == without_losses(shown), line
        if line.startswith("torchrun"):
            runs.append([report for report in output.splitlines() if "loss" in report])
    unbroken, stopped, resumed = runs
    assert stopped and resumed and stopped + resumed == unbroken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]
