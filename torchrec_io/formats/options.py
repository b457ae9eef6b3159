"""A format states its options once, in its source's `open`, which the command line calls without importing torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from ..sources.base import Source
from ..sources.intact import without_broken_images

P = ParamSpec("P")
D = TypeVar("D")


def options_of(
    open_source: Callable[P, Source],
) -> Callable[[Callable[[D, Source], None]], Callable[Concatenate[D, P], None]]:
    """Makes an `__init__` that takes a source take what `open_source` takes, also in `help` and for type checkers."""
    options = inspect.signature(open_source)
    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *options.parameters.values()]

    def decorate(init: Callable[[D, Source], None]) -> Callable[Concatenate[D, P], None]:
        def __init__(self: D, /, *args: P.args, **kwargs: P.kwargs) -> None:
            try:
                options.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{type(self).__name__}(): {error}; it takes {', '.join(options.parameters)}") from None
            init(self, without_broken_images(open_source(*args, **kwargs)))

        vars(__init__)["__signature__"] = inspect.Signature(parameters)
        return __init__

    return decorate
