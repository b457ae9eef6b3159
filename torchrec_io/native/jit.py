"""The decorators for compiled code, and the one place that knows numba's hazards.

A kernel has one signature, taken from its annotations, and compiles on its first call. It allocates nothing: callers
pass output arrays. Kernels may share helpers across files only through this package, whose sources key the disk cache.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import llvmlite.binding
import numba
import numpy as np
from numba import types

# Contiguous arrays of one axis. Only the `Out` forms may be written to.
U8: TypeAlias = np.ndarray
U8Out: TypeAlias = np.ndarray
I64: TypeAlias = np.ndarray
I64Out: TypeAlias = np.ndarray
F64: TypeAlias = np.ndarray
F64Out: TypeAlias = np.ndarray

_TYPES = {"int": types.int64, "float": types.float64, "bool": types.boolean}
for _name, _item in {"U8": types.uint8, "I64": types.int64, "F64": types.float64}.items():
    _TYPES[_name] = types.Array(_item, 1, "C", readonly=True)
    _TYPES[_name + "Out"] = types.Array(_item, 1, "C")

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

F = TypeVar("F", bound=Callable[..., Any])

# A child forked in the middle of a compilation would wait for numba's own lock for ever.
_compiling = threading.Lock()
os.register_at_fork(before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release)


def helper(fn: F) -> F:
    """Compile `fn` into the kernels that call it. Python cannot call it."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(fn))


def kernel(fn: F) -> F:
    """Compile `fn` to run without the GIL."""
    return _lazily(fn, nogil=True)


def gil_kernel(fn: F) -> F:
    """Compile `fn` to keep the GIL: for work so short that winning the GIL back would cost more."""
    return _lazily(fn, nogil=False)


def callback(fn: Callable[..., None]) -> Callable[[], int]:
    """Compile `fn` for C to call. Calling the result gives its address."""

    def jit(signature: Any, **options: Any) -> Any:
        return numba.cfunc(types.void(*signature), _nrt=False, error_model="numpy", **options)

    get = _once(lambda: _compile(fn, jit))
    return lambda: get().address


def cpu_has(feature: str) -> bool:
    """Whether compiled code may use this LLVM feature of the processor."""
    return f"+{feature}" in _cpu_features().split(",")


@functools.cache
def _cpu_features() -> str:
    chosen = numba.config.CPU_FEATURES
    return chosen if chosen is not None else llvmlite.binding.get_host_cpu_features().flatten()


@functools.cache
def _build_tag() -> str:
    """Names a build. Builds that shared a cache file would overwrite each other's code."""
    digest = hashlib.sha256(f"{numba.__version__} {numba.config.BOUNDSCHECK} {_cpu_features()}".encode())
    digest.update((numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:10]


def _once(build: Callable[[], Any]) -> Callable[[], Any]:
    built: Any = None

    def get() -> Any:
        nonlocal built
        if built is None:
            with _compiling:
                if built is None:
                    built = build()
        return built

    return get


def _lazily(fn: F, nogil: bool) -> F:
    get = _once(lambda: _compile(fn, functools.partial(numba.njit, nogil=nogil, **_OPTIONS)))

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        return get()(*args)

    return cast(F, call)


def _compile(fn: Any, jit: Callable[..., Any]) -> Any:
    signature = tuple(_TYPES[p.annotation] for p in inspect.signature(fn).parameters.values())
    fn.__qualname__ = f"{fn.__name__}_{_build_tag()}"
    try:
        return jit(signature, cache=True)(fn)
    except Exception:  # The cache is unwritable, full or damaged. A fault in the kernel itself is raised again below.
        with contextlib.suppress(Exception):
            numba.njit(cache=True)(fn)._cache.flush()
        return jit(signature)(fn)
