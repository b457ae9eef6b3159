"""MindSpore's sharded record format, read and written without MindSpore."""

from .formats.mindrecord.reader import FileReader
from .formats.mindrecord.writer import FileWriter

__all__ = ["FileReader", "FileWriter"]
