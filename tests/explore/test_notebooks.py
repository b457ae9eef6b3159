"""The notebooks run in a real kernel, and give the outputs that they were saved with."""

import os
import re
import sys

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient
from support import ROOT, write_numbered

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.fixture
def manager(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    folder = tmp_path_factory.mktemp("k")
    monkeypatch.setenv("IPYTHONDIR", str(folder))
    return KernelManager(transport="ipc", ip=str(folder / "k"))


def kinds(notebook):
    """For each cell, the kinds of its outputs."""
    return [
        {kind for output in cell.outputs for kind in output.get("data", [output.get("name")])}
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


def texts(notebook):
    """For each cell, the text of its outputs."""
    return [
        "".join(
            output.get("text") or output.data["text/plain"] for output in cell.outputs if output.get("name") != "stderr"
        )
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


def without_sizes(text):
    """The sizes of PNG files, and all that follows from them, depend on Pillow's version."""
    return re.sub(r"[\d▁-█·]+", "#", text)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_notebook_runs(path, manager):
    saved, fresh = nbformat.read(path, 4), nbformat.read(path, 4)
    NotebookClient(fresh, km=manager, timeout=200).execute(cleanup_kc=True)
    assert [kind - {"stderr"} for kind in kinds(fresh)] == kinds(saved)
    compared = without_sizes if path.stem == "exploring" else str
    assert list(map(compared, texts(fresh))) == list(map(compared, texts(saved)))
    assert "Error: " not in nbformat.writes(fresh)
    assert path.stat().st_size < 150_000 and "/tmp/" not in path.read_text()


LEFTOVERS = """
import multiprocessing, os, threading, time
import torchrec_io as rio
from torch.utils.data import DataLoader

def leftovers():
    threads = [thread.name for thread in threading.enumerate() if "torchrec" in thread.name]
    files = [path for fd in os.listdir("/proc/self/fd") if "part-" in (path := os.path.realpath(f"/proc/self/fd/{fd}"))]
    return threads + files + multiprocessing.active_children()

def settled():
    deadline = time.time() + 20
    while leftovers() and time.time() < deadline:
        time.sleep(0.05)
    return leftovers()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
@pytest.mark.slow
def test_an_interrupt_leaves_nothing_behind(tmp_path, manager):
    def run(code, interrupt=False):
        shown = []

        def on_output(message):
            if message["msg_type"] == "stream" and message["content"]["name"] == "stdout":
                shown.append(message["content"]["text"])
                if interrupt and len(shown) == 1:
                    manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=on_output, stop_on_error=False, timeout=120)["content"]
        return reply.get("ename"), "".join(shown).strip()

    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        data = f"ds = rio.TFRecordDataset({str(write_numbered(tmp_path, [500]))!r}).shuffle().repeat().batch(8)"
        assert run(LEFTOVERS + data) == (None, "")
        for loader in "ds", "rio.Loader(ds, num_workers=2)":
            loop = f"for step, batch in enumerate({loader}):\n    if step == 500: print('running', flush=True)"
            assert run(loop, interrupt=True)[0] == "KeyboardInterrupt"
            assert run("print(settled())") == (None, "[]"), loader
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
