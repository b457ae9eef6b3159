"""Attributes that are worked out on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property as lazy
else:

    class lazy:
        """`functools.cached_property` without its lock of Python 3.11, which a forked worker can inherit held."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance: Any, owner: type) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


__all__ = ["lazy", "without_lazy"]


def without_lazy(instance: Any) -> dict[str, Any]:
    """An object's attributes for pickling, less those that it can work out again."""
    return {k: v for k, v in vars(instance).items() if not isinstance(getattr(type(instance), k, None), lazy)}
