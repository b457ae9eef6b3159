"""A set of data files that is written to a URL."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._support.threads import REQUESTS, in_threads
from .folders import RemoteFolder, hidden_name
from .replacing import PendingSet, checksums_of
from .retries import shown


class PendingUploads(PendingSet):
    """Each file is written on this machine and uploaded under a hidden name. They get their names when all are there.

    A store cannot rename several objects at once. So an older set goes first and the first shard comes last: a
    reader finds the old set, the new one, or one that lacks a shard, but never a mixture.
    """

    def __init__(
        self,
        urls: Sequence[str],
        overwrite: bool,
        find_older: Callable[[set[str]], set[str]],
        options: Mapping[str, Any] | None,
    ) -> None:
        folder, _, name = urls[0].rpartition("/")
        if re.match("https?://", urls[0]):
            raise ValueError(f"{shown(urls[0])!r} cannot be written, since HTTP is read-only")
        if not name:
            raise IsADirectoryError(errno.EISDIR, "a file's name is needed, not a directory", shown(urls[0]))
        self._store, self._names = RemoteFolder(f"{folder}/", options), [url.rpartition("/")[2] for url in urls]
        self._hidden: dict[str, str] = {}
        self._staging = tempfile.mkdtemp(prefix="torchrec_io-")
        try:
            super().__init__([os.path.join(self._staging, name) for name in self._names], overwrite, find_older)
        except BaseException:
            shutil.rmtree(self._staging, ignore_errors=True)
            raise

    def send(self, which: int) -> None:
        """Upload a file that is complete, and free its space here."""
        if len(self._names) > 1:
            name = self._names[which]
            self._store.upload(self._hidden.setdefault(name, hidden_name(name)), self.parts[which])
            os.truncate(self.parts[which], 0)

    def publish(self, last_step: Callable[[], None] = lambda: None) -> None:
        with self.writing():
            self._refuse_existing()
            last_step()
            self._rename()
        self.is_published = True
        self.discard()

    def discard(self) -> None:
        super().discard()
        shutil.rmtree(self._staging, ignore_errors=True)
        with contextlib.suppress(OSError):
            while self._hidden:
                self._store.remove(self._hidden.popitem()[1])

    def _rename(self) -> None:
        store, first = self._store, self._names[0]
        listed = store.names() if self._overwrite else set()
        older = self._find_older(listed)
        older |= checksums_of(older) & listed
        if len(self._names) == 1:
            store.put(first, self.parts[0])
        in_threads(store.remove, sorted(older if self._hidden else older - {first}), REQUESTS)
        if self._hidden:
            in_threads(lambda name: store.rename(self._hidden[name], name), self._names[1:], REQUESTS)
            store.rename(self._hidden[first], first)
        self._hidden = {}

    def _refuse_existing(self, note: str = "") -> None:
        if not self._overwrite and (older := self._find_older(self._store.names())):
            cause = "it exists; pass overwrite=True to replace it, or choose another name"
            raise FileExistsError(errno.EEXIST, cause, shown(self._store.path(min(older))))
