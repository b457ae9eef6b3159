"""What S3, GCS and Azure share: objects under keys, in which folders are no more than a common start."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from ..retries import retried_by_client, retrying
from .base import FOLDER, Entry, Info, Location

Page = tuple[list[tuple[str, Info]], Any]
"""Keys with what they hold, and the token of the next page if there is one."""

_PAGE = 1000
_SINGLE_LOOKS = 16
_MOST_LISTED = 200_000


class BucketLocation(Location):
    """Requests go around the clients' own retries, listing caches and inflating. Uploads do not."""

    def info(self) -> Info:
        key = self._key()
        try:
            if not key or self.url.endswith("/"):
                raise FileNotFoundError("there is no such folder")
            found = retrying(self, self._object)
        except (FileNotFoundError, PermissionError) as error:
            # Rights may be given for a folder's content alone, and who may not list is not told what is absent.
            if self._is_folder(may_refuse=isinstance(error, FileNotFoundError)):
                return FOLDER
            raise
        return FOLDER if not found.size and (found.is_folder or self._is_folder(may_refuse=False)) else found

    def look(self) -> Info:
        """Once many names that differ only from a number on have been asked for, one listing answers for the rest."""
        folder, _, name = self.url.rpartition("/")
        if (family := re.match(r"(?!\.)\D*(?=\d)", name)) and self._key():
            if next(self.search.once(("looks", folder, family[0]), itertools.count)) >= _SINGLE_LOOKS:
                listed = self.search.once(("listed", folder, family[0]), lambda: self.moved(folder)._some(family[0]))
                if (found := listed.pop(name, None)) and found.size:  # Whoever asks again gets a new answer.
                    return found
        return self.info()

    def listing(self, start: str = "") -> list[Entry]:
        return self._entries(self._listed(start))

    def upload(self, local: str) -> None:
        with retried_by_client():  # It sends again only the part that has failed.
            super().upload(local)

    def _is_folder(self, may_refuse: bool) -> bool:
        with contextlib.suppress(FileNotFoundError, *(() if may_refuse else (PermissionError,))):
            return any(self._listed("", 1))
        return False

    def _some(self, start: str) -> dict[str, Info]:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return {name: info for name, info in itertools.islice(self._listed(start), _MOST_LISTED) if info.size}
        return {}

    def _listed(self, start: str, most: int = _PAGE) -> Iterator[tuple[str, Info]]:
        """The names in the folder. An object that marks the folder itself has an empty one."""
        folder, token = f"{key}/" if (key := self._key().rstrip("/")) else "", None
        while True:
            found, token = retrying(self, functools.partial(self._page, folder + start, token, most))
            yield from ((key.removeprefix(folder).rstrip("/"), info) for key, info in found)
            if not token:
                return

    def _key(self) -> str:
        client, path = self._client()
        return client.split_path(path)[1]

    def _object(self) -> Info:
        raise NotImplementedError

    def _page(self, prefix: str, token: Any, most: int) -> Page:
        """Keys that have no slash after the prefix, and the folders of those that have."""
        raise NotImplementedError
