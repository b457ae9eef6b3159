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
from numba.core.caching import FunctionCache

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

    code = _Code(fn, jit)
    return lambda: code.get().address


def load_cached() -> None:
    """Load every kernel of the imported modules that is compiled already, which forked workers then inherit."""
    while _unloaded:
        code = _unloaded.pop()
        if code.is_cached():
            code.get()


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


class _Code:
    """One function's machine code, compiled or loaded on first use."""

    def __init__(self, fn: Any, jit: Callable[..., Any]) -> None:
        self._fn, self._jit = fn, jit
        self._compiled: Any = None
        _unloaded.append(self)

    def get(self) -> Any:
        if self._compiled is None:
            with _compiling:
                if self._compiled is None:
                    self._compiled = self._compile()
        return self._compiled

    def is_cached(self) -> bool:
        with _compiling, contextlib.suppress(Exception):
            return bool(self._cache()._cache_file._load_index())
        return False

    def _cache(self) -> Any:
        self._fn.__qualname__ = f"{self._fn.__name__}_{_build_tag()}"
        return FunctionCache(self._fn)

    def _compile(self) -> Any:
        signature = tuple(_TYPES[p.annotation] for p in inspect.signature(self._fn).parameters.values())
        try:
            self._cache()
            return self._jit(signature, cache=True)(self._fn)
        except Exception:  # The cache is unwritable, full or damaged. A fault in the kernel is raised again below.
            with contextlib.suppress(Exception):
                self._cache().flush()
            return self._jit(signature)(self._fn)


_unloaded: list[_Code] = []


def _lazily(fn: F, nogil: bool) -> F:
    get = _Code(fn, functools.partial(numba.njit, nogil=nogil, **_OPTIONS)).get

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        return get()(*args)

    return cast(F, call)
