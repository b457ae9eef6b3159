"""Steps for `map` that work on columns in the reading threads, know their result's schema, and resume exactly."""

from .columns.column import Column
from .errors import RowError
from .sources.image_transforms import CenterCrop, Decode, RandomResizedCrop, Resize
from .sources.transformed import Transform

__all__ = ["CenterCrop", "Column", "Decode", "RandomResizedCrop", "Resize", "RowError", "Transform"]
