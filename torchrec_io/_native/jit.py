"""The decorators for compiled code.

A kernel has one signature, taken from its annotations, and compiles on its first call. It allocates nothing: callers
pass output arrays.
"""

from __future__ import annotations

import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
import numpy.ma  # Numba imports it at the first call, which each forked worker would otherwise pay for.
from numba import types

from .._support.progress import setting_up
from . import compiler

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

F = TypeVar("F", bound=Callable[..., Any])

_compiling = threading.Lock()
_unloaded: list[_Code] = []


def helper(fn: F) -> F:
    """Compile `fn` into the kernels that call it. Python cannot call it."""
    return cast(F, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **compiler.OPTIONS)(fn))


def kernel(fn: F) -> F:
    """Compile `fn` to run without the GIL."""
    return _lazily(fn, nogil=True)


def gil_kernel(fn: F) -> F:
    """Compile `fn` to keep the GIL: for work so short that winning the GIL back would cost more."""
    return _lazily(fn, nogil=False)


def callback(fn: Callable[..., None]) -> Callable[[], int]:
    """Compile `fn` for C to call. Calling the result gives its address."""
    code = _Code(fn, compiler.compile_callback)
    return lambda: code.get().address


class _Code:
    """One function's machine code, compiled or loaded on first use. `build` takes the function and its signature."""

    def __init__(self, fn: Any, build: Callable[[Any, Any], Any]) -> None:
        self._fn, self._build = fn, build
        self._compiled: Any = None
        _unloaded.append(self)

    def get(self) -> Any:
        if self._compiled is None:
            with _compiling, setting_up():
                self._compile()
        return self._compiled

    def load_if_cached(self) -> None:
        if self._compiled is None and compiler.is_cached(self._fn):
            self._compile()

    def _compile(self) -> None:
        if self._compiled is None:
            signature = tuple(_TYPES[p.annotation] for p in inspect.signature(self._fn).parameters.values())
            self._compiled = self._build(self._fn, signature)


def _lazily(fn: F, nogil: bool) -> F:
    get = _Code(fn, functools.partial(compiler.compile_kernel, nogil=nogil)).get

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
