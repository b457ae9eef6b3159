"""`Dataset`, which has the methods of every format, and the datasets that are made of others."""

from ..runtime import scanning  # noqa: F401  (It makes ranks share their scans.)
from .base import Dataset
from .combine import concat, mix, zip
from .indexed import IndexedDataset

__all__ = ["Dataset", "IndexedDataset", "concat", "mix", "zip"]
