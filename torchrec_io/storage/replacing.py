"""A set of data files that takes the place of every older set of its name."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from .atomic import PendingFiles
from .backlog import Backlog
from .saved import forget
from .swap import swap

_CHECKSUMS = (".{}.crc", "{}.crc", "{}.md5", "{}.sha256")
_OFFSET_LISTS = ("{}.idx", "{}.index", "{}.tfindex", "{}.tfidx")
_OFFSET_LIST = re.compile(rb"\d+ \d+\r?(\n|$)|$")


class PendingSet(PendingFiles):
    """Files of one folder, which replace an older set all at once, even across a crash.

    `find_older` picks, from the names in the folder, the files of any set of the same name.
    """

    def __init__(self, paths: Sequence[str], overwrite: bool, find_older: Callable[[set[str]], set[str]]) -> None:
        self.folder, self._find_older = os.path.dirname(paths[0]), find_older
        self._backlog: Backlog | None = None
        super().__init__(paths, overwrite)

    def new_backlog(self) -> Backlog:
        """A place for records whose shard is not known yet, which is discarded with the files."""
        self._backlog = Backlog(self.paths[0])
        return self._backlog

    def discard(self) -> None:
        super().discard()
        if self._backlog:
            self._backlog.discard()

    def _rename(self) -> None:
        new = dict(zip(map(os.path.basename, self.paths), self.parts))
        older = self._older() if self._overwrite else set()
        spare = sorted(older.difference(new))
        if not older or len(new) + len(spare) == 1:
            return super()._rename()
        swap(self.folder, {**new, **dict.fromkeys(spare)})
        self.discard()  # The files have their names now, beside the hidden ones.
        for path in Path(self.folder).glob(".torchrec_io-*.index") if spare else ():
            # Readers check each entry against its file, so one that stays does no harm.
            with contextlib.suppress(OSError, LookupError, TypeError, AttributeError):
                forget(path, set(spare))

    def _older(self) -> set[str]:
        """The names of the files that this set replaces, and of the checksums and indexes that others made of those."""
        listed = self._listed()
        names = self._find_older(listed)

        def beside(patterns: Sequence[str]) -> set[str]:
            return listed.intersection(pattern.format(name) for name in names for pattern in patterns)

        indexes = {name for name in beside(_OFFSET_LISTS) if _lists_offsets(Path(self.folder, name))}
        return names | (checksums_of(names) & listed) | indexes

    def _listed(self) -> set[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(self.folder) as it:
            return {entry.name for entry in it if not entry.is_dir()}
        return set()

    def _refuse_existing(self, note: str = "") -> None:
        super()._refuse_existing(note)
        if not self._overwrite and (older := self._find_older(self._listed())):
            cause = f"an older set of that name exists; pass overwrite=True to replace it, or choose another name{note}"
            raise FileExistsError(errno.EEXIST, cause, os.path.join(self.folder, min(older)))


def checksums_of(names: Collection[str]) -> set[str]:
    """The names under which other programs keep checksums of these files."""
    return {pattern.format(name) for name in names for pattern in _CHECKSUMS}


def _lists_offsets(path: Path) -> bool:
    """Whether it is an index as DALI and the `tfrecord` package write them. Other programs use these endings too."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return bool(_OFFSET_LIST.match(file.read(64)))
    return False
