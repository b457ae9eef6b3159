"""A folder for each file format, and all that a new one needs. "Adding a format" in the docs shows how."""

from ..columns.column import Column
from ..columns.conform import conform
from ..errors import Place, RowError
from ..storage.index import FileScan
from ..storage.paths import find_files
from .files import FileSource

__all__ = ["Column", "FileScan", "FileSource", "Place", "RowError", "conform", "find_files"]
