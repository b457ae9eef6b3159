"""Compiling a function through numba's disk cache, and all that we use of numba's internals to do so.

Those are imported on use. If they have changed, functions compile in each process and without special instructions.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import numpy as np

from .._support.machine import PORTABLE

OPTIONS = {"_nrt": False, "error_model": "numpy"}


def _cpu_features() -> str:
    """Those that numba compiles for, which its settings can make fewer than the processor's."""
    try:
        from numba.core.codegen import get_host_cpu_features

        return get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
    except (ImportError, AttributeError):
        return ""


_FEATURES = _cpu_features()
_TARGET = numba.__version__, numba.config.BOUNDSCHECK, numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
_PRIMITIVES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()


def cpu_has(feature: str) -> bool:
    """Whether compiled code may use this LLVM feature of the processor."""
    return not PORTABLE and f"+{feature}" in _FEATURES.split(",")


def compile_kernel(fn: Any, signature: Any, nogil: bool) -> Any:
    def build(cached: bool) -> Any:
        dispatcher = numba.njit(nogil=nogil, no_cfunc_wrapper=True, **OPTIONS)(fn)
        if cached:
            dispatcher._cache = _cache(fn)
        dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    try:
        return build(cached=True)
    except Exception:  # The cache is unwritable, full or damaged. A fault in the kernel is raised again below.
        _forget(fn)
        return build(cached=False)


def compile_callback(fn: Any, signature: Any) -> Any:
    try:
        from numba.core.ccallback import CFunc

        compiled: Any = CFunc(fn, (signature, numba.void), {}, OPTIONS)
        compiled._cache = _cache(fn)
        compiled.compile()
        return compiled
    except Exception:
        _forget(fn)
        return numba.cfunc(numba.void(*signature), **OPTIONS)(fn)


def is_cached(fn: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(_cache(fn)._cache_file._load_index())
    return False


def _forget(fn: Any) -> None:
    with contextlib.suppress(Exception):
        _cache(fn).flush()


def _cache(fn: Any) -> Any:
    from numba.core.caching import FunctionCache

    # It names the cache's files. Builds that shared a file would overwrite each other's code.
    fn.__qualname__ = f"{fn.__name__}_{digest(fn)}"
    cache = FunctionCache(fn)
    # Numba would first set up its compiler, which takes ten times as long and which our code does not call.
    cache.load_overload = cache._load_overload
    return cache


@functools.cache
def digest(fn: Any) -> str:
    """Changes whenever the machine code of `fn` would. Numba itself looks only at the file that `fn` is in."""
    code = fn.__code__
    parts = [_TARGET, _FEATURES, _PRIMITIVES, code.co_code, code.co_consts, code.co_names, fn.__defaults__]
    for value in _named_by(fn):
        if hasattr(value, "py_func"):
            parts.append(digest(value.py_func))
        elif isinstance(value, np.ndarray):
            parts += value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
        elif not inspect.ismodule(value):
            parts.append(value)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


def _named_by(fn: Any) -> Iterator[Any]:
    """The helpers and constants that numba builds into `fn`, with those that it reaches as `module.name`."""
    names = fn.__code__.co_names
    own = [fn.__globals__[name] for name in names if name in fn.__globals__]
    yield from own
    yield from (cell.cell_contents for cell in fn.__closure__ or ())
    for module in (value for value in own if inspect.ismodule(value) and value is not np):
        yield from (vars(module)[name] for name in names if name in vars(module))
