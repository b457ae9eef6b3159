"""Image files, with a folder for each class."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..columns.column import objects
from ..errors import CorruptRecordError, Place, SchemaError
from ..features import as_names
from .records import Converted, converter_for
from .table import Table

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".jxl", ".avif", ".heic", ".heif"),
)


def image_folder(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    format: str = "tfrecord",
    shards: int = 1,
    overwrite: bool = False,
    *,
    classes: Sequence[str] | None = None,
    extensions: Sequence[str] = EXTENSIONS,
) -> Converted:
    """Write records of `image` (a file's bytes, unchanged), `label`, `class_name` and `file_name`, sorted by path.

    Args:
        input: a folder with a folder for each class. Images may lie at any depth in those.
        classes: the names in the order of their labels, which keeps labels the same for a split that lacks a class.
            By default, the sorted names of the folders.
        extensions: of the files to take, in any case.

    Example:
        >>> import os, PIL.Image
        >>> os.makedirs("photos/cat")
        >>> PIL.Image.new("RGB", (8, 8)).save("photos/cat/1.jpg")
        >>> rio.convert.image_folder("photos", "photos.tfrecord").num_records
        1
    """
    convert, root = converter_for(format), Path(input).expanduser()
    endings = tuple(ending.lower() for ending in as_names(extensions))
    folders = [entry.name for entry in _visible(root) if entry.is_dir()]
    labels = {name: label for label, name in enumerate(folders if classes is None else as_names(classes))}
    if unknown := [name for name in folders if name not in labels]:
        raise ValueError(f"the folders {unknown[:5]} of {str(root)!r} are not among `classes`")
    paths = list(_images(root, endings, ()))
    if not paths:
        raise FileNotFoundError(f"{str(root)!r} has no files that end in one of {endings}")
    names, size = [path.relative_to(root).as_posix() for path in paths], 0
    for path, name in zip(paths, names):
        if "/" not in name:
            raise SchemaError("the image is in no class's folder", Place(str(path)))
        if name.encode(errors="replace").decode() != name:
            raise SchemaError("the path is not UTF-8 text; rename the file", Place(str(path)))
        if not (length := path.stat().st_size):
            raise CorruptRecordError("the image file is empty", Place(str(path)))
        size += length
    owners = [name.partition("/")[0] for name in names]
    arrays = {
        "image": objects(paths),
        "label": np.array([labels[owner] for owner in owners], np.int64),
        "class_name": objects(owners),
        "file_name": objects(names),
    }
    return convert(Table(str(root), arrays, size, image=Path.read_bytes), output, shards, overwrite=overwrite)


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        kept = [entry for entry in listing if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    return sorted(kept, key=lambda entry: entry.name)


def _images(folder: Path, endings: tuple[str, ...], above: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        raise SchemaError("the link leads to a folder that holds it", Place(str(folder)))
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _images(folder / entry.name, endings, (*above, real))
        elif entry.name.lower().endswith(endings):
            yield folder / entry.name
