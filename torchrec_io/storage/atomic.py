"""Output files that appear only when they are complete."""

from __future__ import annotations

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator, Sequence
from typing import Any


class PendingFiles:
    """Hidden files beside their final paths. None is held open, so there may be any number."""

    def __init__(self, paths: Sequence[str], overwrite: bool) -> None:
        self.paths, self._overwrite = list(paths), overwrite
        self._refuse_existing()
        token = uuid.uuid4().hex[:8]
        self.parts = [os.path.join(os.path.dirname(p), f".{os.path.basename(p)}.{token}.part") for p in self.paths]
        try:
            for part in self.parts:
                os.makedirs(os.path.dirname(part) or ".", exist_ok=True)
                open(part, "xb").close()
        except BaseException:
            self.discard()
            raise

    def append(self, which: int, data: Any) -> None:
        with self._naming(which), open(self.parts[which], "r+b") as out:
            out.seek(0, os.SEEK_END)
            out.write(data)

    def publish(self) -> None:
        """Put every file on the disk, and only then give each its name."""
        for which, part in enumerate(self.parts):
            with self._naming(which), open(part, "r+b") as written:
                os.fsync(written.fileno())
        self._refuse_existing(f"; what was written is kept beside it as {os.path.basename(self.parts[0])!r}")
        for part, path in zip(self.parts, self.paths):
            os.replace(part, path)

    def discard(self) -> None:
        for part in self.parts:
            with contextlib.suppress(OSError):
                os.unlink(part)

    def _refuse_existing(self, note: str = "") -> None:
        for path in self.paths:
            if os.path.isdir(path):
                raise IsADirectoryError(errno.EISDIR, f"a file's name is needed, not a directory{note}", path)
            if not self._overwrite and os.path.lexists(path):
                raise FileExistsError(errno.EEXIST, f"the file exists; pass overwrite=True to replace it{note}", path)

    @contextlib.contextmanager
    def _naming(self, which: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.paths[which]) from None
