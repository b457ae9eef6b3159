"""Files behind URLs: passing faults are retried, cut replies are resumed, and credentials are never shown."""

from __future__ import annotations

import hashlib
import io
import random
import re
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO, ClassVar, TypeVar
from urllib.parse import unquote

from ..errors import printable
from .datafile import DataFile
from .stores import Changed, Info, Location

T = TypeVar("T")

ATTEMPTS = 9
FIRST_PAUSE = 0.1
_FIRST_REQUEST = 64 << 10
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, ImportError, ValueError, TypeError)
_NO_CREDENTIALS = (
    ("botocore.exceptions", "NoCredentialsError"),
    ("botocore.exceptions", "PartialCredentialsError"),
    ("google.auth.exceptions", "DefaultCredentialsError"),
)
_UNSTAMPED = "unstamped-"
_USER = re.compile(r"(?<=://)(?:[^/\s]*@|[^/\s:]*:(?!\d*/)[^\s@]*@)")
_QUERY = re.compile(r"(https?://[^?\s]*)\?(?:(?!::)[^\s'\"])*")
_JITTER = random.SystemRandom()  # The global generator is the user's.


def shown(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def retrying(location: Location, request: Callable[[], T]) -> T:
    """The request's result, after up to `ATTEMPTS` tries. An error names the URL, and holds no credentials."""
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return request()
        except Changed:
            raise
        except Exception as error:
            # A library's exception may carry the request, so only its scrubbed words are kept.
            kind: type[Exception] = next((kind for kind in _LASTING if isinstance(error, kind)), ConnectionError)
            if _is_refusal(error):
                kind = PermissionError
            cause = _scrubbed(f"{type(error).__name__}: {error}", location)
        if kind is not ConnectionError:
            raise kind(f"{printable(shown(location.url))}: {cause}")
        if attempt < ATTEMPTS:
            time.sleep(FIRST_PAUSE * 2 ** (attempt - 1) * _JITTER.uniform(0.5, 1))
    raise ConnectionError(f"{printable(shown(location.url))}: gave up after {ATTEMPTS} tries; the last: {cause}")


def _is_refusal(error: Exception) -> bool:
    """A client that has not been imported cannot have raised it, so none is imported here."""
    kinds = tuple(getattr(sys.modules[module], name) for module, name in _NO_CREDENTIALS if module in sys.modules)
    return isinstance(error, kinds) or getattr(error, "status", None) in (401, 403)


def _scrubbed(text: str, location: Location) -> str:
    def strings(value: Any) -> Iterator[str]:
        if isinstance(value, str):
            yield value
        elif isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from strings(item)

    in_url = [*_USER.findall(location.url), location.url.partition("?")[2]]
    words = [word for value in (*in_url, *strings(location.options)) for word in (value, *re.split("[ :@&=]", value))]
    text = shown(text)
    for word in sorted({*words, *map(unquote, words)}, key=len, reverse=True):
        text = text.replace(word, "***") if len(word) > 5 else text
    return printable(text[:500])


@dataclass(frozen=True)
class RemoteFile(DataFile):
    """`address` is a hash of the URL, whose query `path` leaves out. `start` holds first bytes that are at hand."""

    version: str
    address: str
    location: Location = field(repr=False, compare=False)
    start: bytes = field(default=b"", repr=False, compare=False)

    is_remote: ClassVar[bool] = True

    @classmethod
    def of(cls, location: Location, info: Info | None = None) -> RemoteFile:
        info = info or retrying(location, location.info)
        if info.is_folder:
            raise FileNotFoundError(f"{shown(location.url)!r} is a folder, not a file")
        # Where nothing would tell that the object has changed, no other dataset may use what is cached of it.
        version = info.stamp or _UNSTAMPED + uuid.uuid4().hex
        address = hashlib.sha256(_USER.sub("", location.url).encode(errors="replace")).hexdigest()[:16]
        return cls(shown(location.url), info.size, 0, 0, version, address, location)

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def stamp(self) -> str:
        return f"{self.address} {self.version}"

    def sibling(self, name: str) -> DataFile:
        return RemoteFile.of(self.location.sibling(name))

    def write_sibling(self, name: str, write: Callable[[BinaryIO], None]) -> str:
        target = self.location.sibling(name)
        with tempfile.NamedTemporaryFile() as out:
            write(out)  # type: ignore[arg-type]
            out.flush()
            retrying(target, lambda: target.upload(out.name))
        return shown(target.url)

    def open(self, whole: bool = False) -> BinaryIO:
        return io.BufferedReader(_Download(self, whole), _FIRST_REQUEST)

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        with _Download(self, whole=False) as stream:
            stream.seek(start)
            while start < stop:
                piece = stream.piece(stop - start)
                start += len(piece)
                yield piece

    def check_unchanged(self) -> None:
        """Nothing to do: reading checks the version that it gets."""


class _Download(io.RawIOBase):
    """Requests grow while reading is sequential, so a look at the start is cheap and a long read is quick."""

    def __init__(self, file: RemoteFile, whole: bool) -> None:
        self._file, self._expected = file, Info(file.size, "" if file.version.startswith(_UNSTAMPED) else file.version)
        self._request_size = file.size if whole else _FIRST_REQUEST
        self._position, self._piece = 0, memoryview(file.start)
        self._reply: Generator[bytes, None, None] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (0, self._position, self._file.size)[whence]
        if target < 0:
            raise ValueError(f"cannot seek to {target}")
        if not 0 <= target - self._position <= len(self._piece):
            self._hang_up()
            self._request_size, self._piece = _FIRST_REQUEST, memoryview(b"")
        self._position, self._piece = target, self._piece[max(target - self._position, 0) :]
        return target

    def close(self) -> None:
        self._hang_up()
        super().close()

    def readinto(self, buffer: Any) -> int:
        piece = self.piece(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def piece(self, most: int) -> Any:
        """The next bytes, as many as are at hand."""
        if self._position >= self._file.size:
            return b""
        if not self._piece:
            try:
                self._piece = memoryview(retrying(self._file.location, lambda: self._next_piece(most)))
            except Changed as change:
                raise self._file.changed(change.args[0]) from None
            except FileNotFoundError:
                raise self._file.changed(None) from None
        size = min(most, len(self._piece), self._file.size - self._position)
        self._position, piece, self._piece = self._position + size, self._piece[:size], self._piece[size:]
        return piece

    def _next_piece(self, wanted: int) -> bytes:
        if self._reply and (piece := next(self._reply, None)):  # A reply that has failed gives nothing more.
            return piece
        stop = min(self._position + max(self._request_size, wanted), self._file.size)
        self._reply = self._file.location.read(self._position, stop, self._expected)
        if not (piece := next(self._reply, None)):
            raise ConnectionError(f"the reply ended at byte {self._position} of {self._file.size}")
        self._request_size = min(4 * self._request_size, self._file.size)
        return piece

    def _hang_up(self) -> None:
        if self._reply:
            self._reply.close()
        self._reply = None
