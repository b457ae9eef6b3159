"""A format states its options once, where its source is made: the command line does that without torch."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from ..sources.base import Source

P = ParamSpec("P")


def options_of(opener: Callable[P, Source]) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Give a dataset's `__init__` the signature of `opener`: in editors, in `help` and in errors."""
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    signature = inspect.Signature([own, *inspect.signature(opener).parameters.values()], return_annotation="None")

    def decorate(init: Callable[..., None]) -> Any:
        @functools.wraps(init)
        def checked(*arguments: Any, **options: Any) -> None:
            try:
                signature.bind(*arguments, **options)
            except TypeError as error:
                known = ", ".join(list(signature.parameters)[1:])
                raise TypeError(f"{init.__qualname__}(): {error}; it takes {known}") from None
            init(*arguments, **options)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked

    return decorate
