"""Replacing many files of one folder so that any reader, after any crash, sees all the old or all the new."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Mapping


def swap(folder: str, new: Mapping[str, str | None]) -> None:
    """Give each name in the folder the content of the file at a path, or remove it for None.

    Renames are atomic only one at a time. So each name first becomes a symbolic link to its own old content, by way of
    one link that they all share. Renaming that link switches them all, and then they become plain files again. A file
    system without links gets one rename after another.
    """
    work = tempfile.mkdtemp(".swap", ".", folder)
    try:
        _prepare(folder, work, new)
    except OSError as error:
        shutil.rmtree(work, ignore_errors=True)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise
        for name, path in new.items():
            _move(path, os.path.join(folder, name))
        return
    linked = []
    try:
        for name in new:
            linked.append(name)
            os.replace(os.path.join(work, "links", name), os.path.join(folder, name))
        os.replace(os.path.join(work, "next"), os.path.join(work, "current"))
    except BaseException:
        _settle(folder, work, linked)
        raise
    _settle(folder, work, linked)


def is_left_over(path: str) -> bool:
    """Whether a name leads nowhere since a swap was cut short, and only the other set has such a file."""
    return os.path.islink(path) and not os.path.exists(path) and ".swap/current/" in os.readlink(path)


def _prepare(folder: str, work: str, new: Mapping[str, str | None]) -> None:
    shutil.copymode(folder, work)
    for part in ("old", "new", "links"):
        os.mkdir(os.path.join(work, part))
    os.symlink("old", os.path.join(work, "current"))
    os.symlink("new", os.path.join(work, "next"))
    for name, path in new.items():
        os.symlink(os.path.join(os.path.basename(work), "current", name), os.path.join(work, "links", name))
        if os.path.exists(old := os.path.realpath(os.path.join(folder, name))):
            os.link(old, os.path.join(work, "old", name))
        if path:
            os.link(path, os.path.join(work, "new", name))


def _settle(folder: str, work: str, names: list[str]) -> None:
    """Turn links into the files that they lead to. If that fails, they stay as links, which read the same."""
    with contextlib.suppress(OSError):
        for name in names:
            source = os.path.join(work, "current", name)
            _move(source if os.path.exists(source) else None, os.path.join(folder, name))
        shutil.rmtree(work)


def _move(source: str | None, target: str) -> None:
    if source:
        os.replace(source, target)
    elif os.path.lexists(target):
        os.unlink(target)
