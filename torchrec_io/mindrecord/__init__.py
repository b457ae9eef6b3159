"""MindSpore's sharded record format, read and written without MindSpore."""

from .reader import FileReader
from .writer import FileWriter

__all__ = ["FileReader", "FileWriter"]
