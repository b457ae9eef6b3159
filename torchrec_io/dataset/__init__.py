"""`Dataset`, which has the methods of every format, and the datasets that are made of others."""

from .base import Dataset
from .combine import concat, mix, zip
from .indexed import IndexedDataset

__all__ = ["Dataset", "IndexedDataset", "concat", "mix", "zip"]
