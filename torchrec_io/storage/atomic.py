"""Output files that appear only when they are complete."""

from __future__ import annotations

import contextlib
import errno
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Self


def local_path(path: str | os.PathLike[str]) -> str:
    """The path that a writer was given, unless it is a URL."""
    if "://" in (spelled := os.path.expanduser(path)):
        raise ValueError("this format is written to local files; copy them to the store afterwards")
    return spelled


class PendingFiles:
    """Hidden files beside their final paths. None is held open, so there may be any number.

    They are open until they are published or discarded. A `with` block does the first, or the second if it raises.
    """

    def __init__(self, paths: Sequence[str], overwrite: bool) -> None:
        self.paths, self._overwrite = list(paths), overwrite
        self.is_open, self.is_published = True, False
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        if kind is None:
            self.publish()
        else:
            self.discard()

    def write(self, data: bytes) -> None:
        """Give the first file its whole content."""
        with self.naming(), open(self.parts[0], "wb") as out:
            out.write(data)

    def publish(self, last_step: Callable[[], None] = lambda: None) -> None:
        """Put every file on the disk, take the last step, and only then give each its name.

        If a name has been taken meanwhile, what was written stays hidden. After any other failure it is gone.
        """
        for which, part in enumerate(self.parts):
            with self.writing(which), open(part, "r+b") as written:
                os.fsync(written.fileno())
        self.is_open = False
        self._refuse_existing(f"; what was written is kept beside it as {os.path.basename(self.parts[0])!r}")
        with self.writing():
            last_step()
            self._rename()
        self.is_published = True

    def discard(self) -> None:
        self.is_open = False
        for part in self.parts:
            with contextlib.suppress(OSError):
                os.unlink(part)

    @contextlib.contextmanager
    def naming(self, which: int = 0) -> Iterator[None]:
        """Have the system's errors name a file by its final path."""
        try:
            yield
        except OSError as error:
            if error.errno is None or error.filename in self.paths:
                raise
            raise OSError(error.errno, error.strerror, self.paths[which]) from None

    @contextlib.contextmanager
    def writing(self, which: int = 0) -> Iterator[None]:
        """As `naming`. A failure may leave part of a block written, so it discards all the files."""
        try:
            with self.naming(which):
                yield
        except BaseException:
            self.discard()
            raise

    def _rename(self) -> None:
        for part, path in zip(self.parts, self.paths):
            os.replace(part, path)

    def _refuse_existing(self, note: str = "") -> None:
        for path in self.paths:
            if os.path.isdir(path):
                raise IsADirectoryError(errno.EISDIR, f"a file's name is needed, not a directory{note}", path)
            if not self._overwrite and os.path.lexists(path):
                raise FileExistsError(errno.EEXIST, f"the file exists; pass overwrite=True to replace it{note}", path)
