"""What we take from other libraries without a promise, and what is declared."""

import ast
import importlib.metadata
import multiprocessing.connection
import re
import sys
import tomllib

import numpy as np
import pytest
import simplejpeg
from made_up import encoded
from PIL import Image
from support import ROOT

from torchrec_io._compat.processes import children
from torchrec_io._native.libjpeg import lost_pixels

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
JPEG = encoded(NOISE, "JPEG", restart_marker_blocks=1)


def imported(path):
    """The full names of all that a module imports, with `..` before those of our own."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'..' * bool(node.level)}{node.module}.{alias.name}" for alias in node.names)


def test_all_that_is_imported_is_declared():
    def normal(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [part for name, parts in project["optional-dependencies"].items() if name != "dev" for part in parts]
    declared, providers = (
        set(map(normal, project["dependencies"] + extras)),
        importlib.metadata.packages_distributions(),
    )
    used = {name.split(".")[0] for path in (ROOT / "torchrec_io").rglob("*.py") for name in imported(path)}
    used -= {"", "pytorch_lightning", *sys.stdlib_module_names}  # Lightning's other name serves those who have it.
    assert [name for name in used if not declared & set(map(normal, providers.get(name, [name])))] == []


def test_only_native_reaches_below_numbas_public_names():
    paths = [path for path in (ROOT / "torchrec_io").rglob("*.py") if path.parent.name != "_native"]
    low_level = re.compile(r"llvmlite|numba(?!\.types$)|.*_native\.memory\.primitive")
    assert [(path.name, name) for path in paths for name in imported(path) if low_level.match(name)] == []


def test_multiprocessing_still_lists_its_children():
    child = multiprocessing.get_context("spawn").Process(target=int)
    child.start()
    multiprocessing.connection.wait([child.sentinel])
    assert child in children() and child in multiprocessing.process._children
    child.join()


@pytest.mark.parametrize(
    ("file", "is_lost"),
    [
        (JPEG[:-200], True),
        (JPEG[:-200] + JPEG[-2:], True),
        (JPEG.replace(b"\xff\xd1", b"\xff\xd5"), True),
        (JPEG[:-60] + b"\xff\0" * 29 + JPEG[-2:], True),
        (JPEG[:-2] + b"many stray bytes" + JPEG[-2:], False),
    ],
    ids=["cut", "short scan", "wrong restart", "bad code", "stray bytes"],
)
def test_libjpeg_still_words_its_complaints_as_we_expect(file, is_lost):
    with pytest.raises(ValueError) as caught:
        simplejpeg.decode_jpeg(file)
    assert lost_pixels(caught.value) == is_lost, caught.value
