"""The base of datasets whose formats can leave out damaged records."""

from __future__ import annotations

from ..sources.files import FileSource
from .base import Dataset


class FileDataset(Dataset):
    def __init__(self, source: FileSource) -> None:
        self._files = source
        super().__init__(source)

    @property
    def damaged(self) -> list[str]:
        """The place and cause of everything that `skip_damaged` left out."""
        return self._files.damaged
