"""A source as a pandas `DataFrame`. It does not go by way of Arrow, which would take arrays of several axes apart."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..columns.column import Column, objects
from ..columns.values import as_array, is_tensor
from ..sources.base import Source
from .gathering import cells, gathered

try:
    import pandas as pd
except ImportError as error:
    raise ImportError("to_pandas() needs pandas; run `pip install 'torchrec_io[tables]'`") from error


def to_pandas(source: Source) -> pd.DataFrame:
    return pd.DataFrame({name: _series(column) for name, column in gathered(source).items()}, copy=False)


def _series(column: Column) -> pd.Series:
    if column.loose:
        return _inferred([_plain(value) for value in column.values])
    values = column.values
    if column.offsets or values.ndim > 1 or values.dtype == object:
        return pd.Series(objects(cells(column)))
    if column.present is None:
        return pd.Series(values)
    return pd.Series(values if values.dtype.kind in "fc" else pd.array(values)).where(column.present)


def _inferred(values: list[Any]) -> pd.Series:
    kind = pd.api.types.infer_dtype(held := objects(values), skipna=True)
    if kind in ("integer", "boolean") and any(value is None for value in values):
        return pd.Series(pd.array(values))
    is_numbers = kind in ("integer", "boolean", "floating", "mixed-integer-float", "complex")
    return pd.Series(values if is_numbers else held)


def _plain(value: Any) -> Any:
    value = as_array(value) if is_tensor(value) else value
    return value[()] if isinstance(value, np.ndarray) else value
