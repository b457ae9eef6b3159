"""Kernels and their disk cache. These fail when the internals of numba that we use change."""

import os
import subprocess
import sys

import pytest
from support import ROOT

KERNELS = """
from __future__ import annotations
import ctypes
import parts
from parts import FIRST, scaled
from torchrec_io._native.jit import callback, kernel

@kernel
def total(x: int) -> int:
    return scaled(x) + FIRST + parts.SECOND

@callback
def nothing(x: int) -> None:
    pass

ctypes.CFUNCTYPE(None, ctypes.c_int64)(nothing())(0)
print(total(1))
"""
PARTS = """
import numpy as np
from torchrec_io._native.jit import helper

FIRST, SECOND, _TABLE = 10, 200, np.array([0, 3000])

@helper
def _looked_up(x):
    return _TABLE[x] + 40000

@helper
def scaled(x):
    return _looked_up(x)
"""


def run(code, folder=ROOT, **variables):
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1", **variables}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=folder, env=variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "parts.py").write_text(PARTS)
    return tmp_path


def test_a_second_process_loads_what_the_first_compiled(folder):
    first = run("import kernels", folder, NUMBA_DEBUG_CACHE="1")
    check = "import kernels, torchrec_io._native.compiler as c; assert c.is_cached(kernels.total.__wrapped__)"
    second = run(check, folder, NUMBA_DEBUG_CACHE="1")
    assert (first.count("data saved"), second.count("data saved"), second.count("data loaded")) == (2, 0, 2)
    assert "43210" in second.splitlines()


@pytest.mark.slow
def test_a_kernel_follows_changes_in_another_file(folder):
    source, found = PARTS, []
    for old, new in [("", ""), ("10", "50"), ("200", "600"), ("3000", "7000"), ("40000", "80000")]:
        (folder / "parts.py").write_text(source := source.replace(old, new))
        found.append(int(run("import kernels", folder)))
    assert found == [43210, 43250, 43650, 47650, 87650]


@pytest.mark.slow
def test_every_kernel_has_the_same_digest_in_each_process():
    code = """
import importlib, pkgutil, torchrec_io
from torchrec_io._native import compiler, jit
for module in pkgutil.walk_packages(torchrec_io.__path__, "torchrec_io."):
    if not module.name.endswith(("__main__", "lightning")):
        importlib.import_module(module.name)
for code in jit._unloaded:
    print(code._fn.__module__, code._fn.__name__, compiler.digest(code._fn))
"""
    first = run(code, PYTHONHASHSEED="1").splitlines()
    assert len(first) > 40
    assert first == run(code, PYTHONHASHSEED="2").splitlines()


def test_a_damaged_cache_is_passed_over(folder):
    run("import kernels", folder, NUMBA_CACHE_DIR=str(folder))
    assert [path.write_bytes(b"junk") for path in folder.rglob("*.nbc")] == [4, 4]
    assert run("import kernels", folder, NUMBA_CACHE_DIR=str(folder)) == "43210\n"


def test_kernels_compile_when_numbas_internals_are_gone(folder):
    code = """
import numba.core.caching, numba.core.ccallback, numba.core.codegen as codegen
kept = codegen.get_host_cpu_features
del numba.core.caching.FunctionCache, codegen.get_host_cpu_features
from torchrec_io._native.compiler import cpu_has
assert not cpu_has("sse2")
codegen.get_host_cpu_features = kept
import kernels
"""
    assert run(code, folder) == "43210\n"


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"NUMBA_ENABLE_AVX": "1"}, "True"),
        ({"NUMBA_ENABLE_AVX": "0"}, "False"),
        ({"NUMBA_ENABLE_AVX": "1", "NUMBA_CPU_NAME": "generic"}, "False"),
        ({"NUMBA_ENABLE_AVX": "1", "TORCHREC_IO_PORTABLE": "1"}, "False"),
    ],
)
def test_instructions_are_used_only_if_numba_compiles_for_them(variables, wanted):
    code = """
import llvmlite.binding as llvm
features = llvm.get_host_cpu_features()
features.update(avx512vbmi=True, avx512vbmi2=True)
llvm.get_host_cpu_features = lambda: features
from torchrec_io._native import wide
print(wide.AVAILABLE)
"""
    assert run(code, **{"TORCHREC_IO_PORTABLE": "0", **variables}).strip() == wanted
