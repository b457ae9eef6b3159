"""A format states its options once, in its source's `open`, which the command line calls without importing torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from ..dataset.base import Dataset
from ..sources.base import Source

P = ParamSpec("P")


def init_from(open_source: Callable[P, Source]) -> Callable[Concatenate[Dataset, P], None]:
    """The `__init__` of a dataset that takes what `open_source` takes, and shows so in `help` and to type checkers."""
    options = inspect.signature(open_source)

    def __init__(self: Dataset, /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            options.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}(): {error}; it takes {', '.join(options.parameters)}") from None
        Dataset.__init__(self, open_source(*args, **kwargs))

    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *options.parameters.values()]
    vars(__init__)["__signature__"] = inspect.Signature(parameters)
    return __init__
