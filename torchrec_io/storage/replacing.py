"""A set of data files that takes the place of every older set of its name."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from .arrays import read_arrays, write_arrays
from .atomic import PendingFiles
from .datafile import DataFile

_CHECKSUMS = (".{}.crc", "{}.crc", "{}.md5", "{}.sha256")
_OFFSET_LISTS = ("{}.idx", "{}.index", "{}.tfindex", "{}.tfidx")
_OFFSET_LIST = re.compile(rb"\d+ \d+\r?(\n|$)|$")


class PendingSet(PendingFiles):
    """Files of one folder. `find_older` picks, from the names in it, the files of any set of the same name."""

    def __init__(self, paths: Sequence[str], overwrite: bool, find_older: Callable[[set[str]], set[str]]) -> None:
        self.folder, self._find_older = os.path.dirname(paths[0]), find_older
        super().__init__(paths, overwrite)

    def older(self) -> set[str]:
        """The names of the files that this set replaces, and of the checksums and indexes that others made of those."""
        listed = self._listed()
        names = self._find_older(listed)

        def beside(patterns: Sequence[str]) -> set[str]:
            return listed.intersection(pattern.format(name) for name in names for pattern in patterns)

        return names | beside(_CHECKSUMS) | {n for n in beside(_OFFSET_LISTS) if _lists_offsets(Path(self.folder, n))}

    def publish(self) -> None:
        older = self.older() if self._overwrite else set()
        super().publish()
        self.clear_away(older)

    def clear_away(self, older: set[str]) -> None:
        """Remove those of the older files that no new one has replaced, and their entries in saved indexes."""
        names = older.difference(map(os.path.basename, self.paths))
        for name in names:
            Path(self.folder, name).unlink(missing_ok=True)
        for path in Path(self.folder).glob(".torchrec_io-*.index") if names else ():
            # Readers check each entry against its file, so one that stays does no harm.
            with contextlib.suppress(OSError, LookupError, TypeError, AttributeError):
                _forget(path, names)

    def _listed(self) -> set[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(self.folder) as it:
            return {entry.name for entry in it if not entry.is_dir()}
        return set()

    def _refuse_existing(self, note: str = "") -> None:
        super()._refuse_existing(note)
        if not self._overwrite and (older := self._find_older(self._listed())):
            cause = f"an older set of that name exists; pass overwrite=True to replace it, or choose another name{note}"
            raise FileExistsError(errno.EEXIST, cause, os.path.join(self.folder, min(older)))


def _lists_offsets(path: Path) -> bool:
    """Whether it is an index as DALI and the `tfrecord` package write them. Other programs use these endings too."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return bool(_OFFSET_LIST.match(file.read(64)))
    return False


def _forget(path: Path, names: Collection[str]) -> None:
    content = read_arrays(path)
    if not content or content.note.keys().isdisjoint(names):
        return
    notes, offsets, stop = {}, [], 0
    for name, note in content.note.items():
        own = content.arrays["offsets"][stop : (stop := stop + note["count"] + 1)]
        if name not in names:
            notes[name] = note
            offsets.append(own)
    if not notes:
        return path.unlink()
    DataFile.at(str(path)).write_sibling(path.name, lambda out: write_arrays(out, notes, {"offsets": offsets}))
