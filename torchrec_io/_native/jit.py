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
import numpy.ma  # Numba imports it at the first call, which each forked worker would otherwise pay for.
from numba import types
from numba.core.caching import FunctionCache, NullCache
from numba.core.ccallback import CFunc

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

_compiling = threading.Lock()
_unloaded: list[_Code] = []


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

    def build(fn: Any, signature: Any, cache: Any) -> Any:
        compiled: Any = CFunc(fn, (signature, types.void), {}, {"_nrt": False, "error_model": "numpy"})
        compiled._cache = cache
        compiled.compile()
        return compiled

    code = _Code(fn, build)
    return lambda: code.get().address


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


class _Cache(FunctionCache):
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba would first set up its compiler, which takes ten times as long and which our code does not call."""
        return self._load_overload(sig, target_context)


class _Code:
    """One function's machine code, compiled or loaded on first use. `build` takes it, its signature and a cache."""

    def __init__(self, fn: Any, build: Callable[[Any, Any, Any], Any]) -> None:
        self._fn, self._build = fn, build
        self._compiled: Any = None
        _unloaded.append(self)

    def get(self) -> Any:
        if self._compiled is None:
            with _compiling:
                if self._compiled is None:
                    self._compiled = self._compile()
        return self._compiled

    def load_if_cached(self) -> None:
        with contextlib.suppress(Exception):
            if self._compiled is None and self._cache()._cache_file._load_index():
                self._compiled = self._compile()

    def _cache(self) -> Any:
        self._fn.__qualname__ = f"{self._fn.__name__}_{_build_tag()}"
        return _Cache(self._fn)

    def _compile(self) -> Any:
        signature = tuple(_TYPES[p.annotation] for p in inspect.signature(self._fn).parameters.values())
        try:
            return self._build(self._fn, signature, self._cache())
        except Exception:  # The cache is unwritable, full or damaged. A fault in the kernel is raised again below.
            with contextlib.suppress(Exception):
                self._cache().flush()
            return self._build(self._fn, signature, NullCache())


def _lazily(fn: F, nogil: bool) -> F:
    def build(fn: Any, signature: Any, cache: Any) -> Any:
        dispatcher = numba.njit(nogil=nogil, **_OPTIONS)(fn)
        dispatcher._cache = cache
        dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    get = _Code(fn, build).get

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        return get()(*args)

    return cast(F, call)


def _before_fork() -> None:
    """Load the kernels that are compiled already, so that the workers of each pass inherit them.

    The lock stays held, since a child forked in the middle of a compilation would wait for numba's own for ever.
    """
    _compiling.acquire()
    while _unloaded:
        _unloaded.pop().load_if_cached()


os.register_at_fork(before=_before_fork, after_in_parent=_compiling.release, after_in_child=_compiling.release)
