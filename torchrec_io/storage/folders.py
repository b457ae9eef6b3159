"""A folder to write to, on disk or behind a URL, in which a file has its name only once it is whole."""

from __future__ import annotations

import contextlib
import os
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from .paths import is_url
from .retries import retrying, shown
from .stores import locate

T = TypeVar("T")

_ATOMIC_UPLOADS = {"s3", "gs", "gcs", "az", "abfs"}


def spelling(path: str | os.PathLike[str]) -> str:
    """A URL, or else a local path."""
    return os.path.expanduser(os.fsdecode(path).removeprefix("file://"))


def hidden_name(name: str) -> str:
    return f".{name}.{uuid.uuid4().hex[:8]}.part"


def folder_at(path: str | os.PathLike[str], options: Mapping[str, Any] | None) -> Folder:
    return RemoteFolder(spelled, options) if is_url(spelled := spelling(path)) else LocalFolder(spelled)


class Folder(ABC):
    """It need not exist yet. `title` is what messages show."""

    title: str

    @abstractmethod
    def path(self, name: str) -> str:
        """What a reader opens."""

    @abstractmethod
    def names(self) -> set[str]: ...

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""

    @abstractmethod
    def add(self, name: str, pieces: Iterable[Any]) -> None:
        """Make a file of these pieces, unless another process has made it by the time that they end."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """The file may be gone already."""


class LocalFolder(Folder):
    def __init__(self, path: str) -> None:
        self.title = os.path.abspath(path)

    def path(self, name: str) -> str:
        return os.path.join(self.title, name)

    def names(self) -> set[str]:
        return set(os.listdir(self.title)) if os.path.lexists(self.title) else set()

    def has(self, name: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            os.close(os.open(self.title, os.O_RDONLY))  # NFS then forgets which names it found missing.
        return os.path.lexists(self.path(name))

    def read(self, name: str) -> bytes | None:
        return Path(self.path(name)).read_bytes() if self.has(name) else None

    def add(self, name: str, pieces: Iterable[Any]) -> None:
        os.makedirs(self.title, exist_ok=True)
        part = hidden_name(name)
        try:
            with open(self.path(part), "xb") as out:
                out.writelines(pieces)
                out.flush()
                os.fsync(out.fileno())
            try:
                os.link(self.path(part), self.path(name))
            except OSError:  # The name is taken, or the file system has no links.
                if not self.has(name):
                    os.replace(self.path(part), self.path(name))
        finally:
            self.remove(part)

    def remove(self, name: str) -> None:
        Path(self.path(name)).unlink(missing_ok=True)


class RemoteFolder(Folder):
    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type(options).__name__}")
        self._url, self._options, self.title = url.removesuffix("/"), dict(options or {}), shown(url)
        if "::" in url:
            raise ValueError(f"{self.title!r} is a chain of URLs, which cannot be written to; give the store's own URL")
        self._is_atomic = url.partition("://")[0] in _ATOMIC_UPLOADS

    def path(self, name: str) -> str:
        return f"{self._url}/{name}"

    def names(self) -> set[str]:
        def listed(client: Any, path: str) -> set[str]:
            found = {entry.rstrip("/") for entry in client.ls(path, detail=False)} - {path.rstrip("/")}
            return {entry.rpartition("/")[2] for entry in found}

        return self._ask("", listed) or set()

    def has(self, name: str) -> bool:
        return self._ask(name, lambda client, path: client.info(path)) is not None

    def read(self, name: str) -> bytes | None:
        return self._ask(name, lambda client, path: client.cat_file(path))

    def add(self, name: str, pieces: Iterable[Any]) -> None:
        with tempfile.NamedTemporaryFile() as out:
            out.writelines(pieces)
            out.flush()
            if not self.has(name):
                self.put(name, out.name)

    def write(self, name: str, data: bytes) -> None:
        """Make or replace a file that may be seen half written."""
        self._ask(name, lambda client, path: client.pipe_file(path, data))

    def put(self, name: str, local: str) -> None:
        """Make or replace a file, all at once."""
        if self._is_atomic:
            return self.upload(name, local)
        part = hidden_name(name)
        try:
            self.upload(part, local)
            self.rename(part, name)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(part)
            raise

    def upload(self, name: str, local: str) -> None:
        if not self._is_atomic:
            self._ask("", lambda client, path: client.makedirs(path, exist_ok=True))
        target = locate(self.path(name), self._options)
        retrying(target, lambda: target.upload(local))

    def rename(self, old: str, new: str) -> None:
        def move(client: Any, path: str) -> bool:
            target = f"{path.rpartition('/')[0]}/{new}"
            if self._is_atomic:  # `mv` would take brackets in a name for a pattern.
                client.cp_file(path, target)
                client.rm_file(path)
            else:
                client.mv(path, target)
            return True

        if not self._ask(old, move) and not self.has(new):  # An attempt may have worked whose reply was lost.
            raise FileNotFoundError(f"{shown(self.path(old))!r} has vanished since it was uploaded")

    def remove(self, name: str) -> None:
        self._ask(name, lambda client, path: client.rm_file(path))

    def _ask(self, name: str, request: Callable[[Any, str], T]) -> T | None:
        """The answer of the store itself and not of its client's memory, or None if the file is not there."""
        location = locate(self.path(name), self._options)

        def send() -> T:
            client, path = location._client()
            client.invalidate_cache()
            return request(client, path)

        try:
            return retrying(location, send)
        except FileNotFoundError:
            return None
