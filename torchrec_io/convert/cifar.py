"""CIFAR-10 and CIFAR-100, from their Python or binary versions."""

from __future__ import annotations

import gzip
import os
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..columns.column import objects
from ..errors import CorruptRecordError, Place
from .pickled import read_pickled_dict
from .records import Converted, converter_for
from .table import Table

_PIXELS = 3 * 32 * 32
_MAX_BYTES = 1 << 30


class _Kind(NamedTuple):
    """`labels` maps our names, in the binary version's order, to the Python version's key and the count of classes."""

    title: str
    splits: dict[str, list[str]]
    labels: dict[str, tuple[str, int]]


_TEN = _Kind(
    "CIFAR-10", {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}, {"label": ("labels", 10)}
)
_HUNDRED = _Kind(
    "CIFAR-100",
    {"train": ["train"], "test": ["test"]},
    {"coarse_label": ("coarse_labels", 20), "label": ("fine_labels", 100)},
)


def cifar10(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    format: str = "tfrecord",
    shards: int = 1,
    overwrite: bool = False,
    *,
    split: str = "train",
) -> Converted:
    """Write records of `image` (uint8 `[32, 32, 3]`), `label` and, from the Python version, `file_name`.

    Args:
        input: the archive as it was downloaded, its unpacked folder, or one batch file.
        split: which batches of an archive or folder to take: `"train"` or `"test"`.

    Example:
        >>> np.zeros((2, 1 + 3072), np.uint8).tofile("test_batch.bin")  # Two black images, each after its label.
        >>> rio.convert.cifar10(".", "cifar.tfrecord", split="test").num_records
        2
    """
    return converter_for(format)(_read(_TEN, input, split), output, shards, overwrite=overwrite)


def cifar100(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    format: str = "tfrecord",
    shards: int = 1,
    overwrite: bool = False,
    *,
    split: str = "train",
) -> Converted:
    """As `cifar10`, with the fine class in `label` and the superclass in `coarse_label`.

    Example:
        >>> np.zeros((2, 2 + 3072), np.uint8).tofile("train.bin")
        >>> list(rio.convert.cifar100(".", "cifar.tfrecord").features)
        ['image', 'coarse_label', 'label']
    """
    return converter_for(format)(_read(_HUNDRED, input, split), output, shards, overwrite=overwrite)


def _read(kind: _Kind, input: str | os.PathLike[str], split: str) -> Table:
    if split not in kind.splits:
        raise ValueError(f"split must be 'train' or 'test', not {split!r}")
    path, wanted = Path(input).expanduser(), kind.splits[split]
    if path.is_dir() or path.name.endswith((".tar", ".tar.gz", ".tgz")):
        found: dict[str, dict[str, np.ndarray]] = {}
        for name, data in (_in_folder if path.is_dir() else _in_archive)(path, wanted):
            stem = os.path.basename(name).removesuffix(".bin")
            if stem in found:
                raise ValueError(f"{str(path)!r} has more than one {stem!r}; give the folder of one version")
            found[stem] = _batch(kind, name, data)
        if missing := [name for name in wanted if name not in found]:
            raise FileNotFoundError(f"{str(path)!r} lacks {kind.title}'s {missing}, with or without '.bin'")
        batches = [found[name] for name in wanted]
    else:
        batches = [_batch(kind, str(path), _content(path))]
    names = [name for name in batches[0] if all(name in batch for batch in batches)]
    arrays = {name: np.concatenate([batch[name] for batch in batches]) for name in names}
    return Table(str(path), arrays, arrays["image"].nbytes)


def _check_size(name: str, size: int) -> None:
    if size > _MAX_BYTES:
        raise CorruptRecordError(f"a batch of {size} bytes is over the limit of {_MAX_BYTES}", Place(name))


def _content(path: Path) -> bytes:
    _check_size(str(path), path.stat().st_size)
    return path.read_bytes()


def _in_folder(folder: Path, wanted: list[str]) -> Iterator[tuple[str, bytes]]:
    for pattern in ("*", "*/*"):
        paths = sorted(p for p in folder.glob(pattern) if p.name.removesuffix(".bin") in wanted and p.is_file())
        if paths:
            yield from ((str(path), _content(path)) for path in paths)
            return


def _in_archive(path: Path, wanted: list[str]) -> Iterator[tuple[str, bytes]]:
    """Members are read into memory, and none is unpacked."""
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and os.path.basename(member.name).removesuffix(".bin") in wanted:
                    _check_size(name := f"{path}/{member.name}", member.size)
                    yield name, archive.extractfile(member).read()  # type: ignore[union-attr]
            while archive.fileobj.read(1 << 20):
                pass  # The checksum of a gzip stream is at its end.
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise CorruptRecordError(f"the archive is damaged or cut short ({error})", Place(str(path))) from None


def _batch(kind: _Kind, name: str, data: bytes) -> dict[str, np.ndarray]:
    try:
        batch = _binary(kind, data) if name.endswith(".bin") else _python(kind, read_pickled_dict(data))
        pixels = batch["image"]
        if pixels.dtype != np.uint8 or pixels.shape[1:] != (_PIXELS,) or not len(pixels):
            raise ValueError(f"its images are {pixels.dtype} {pixels.shape}")
        if any(array.shape != pixels.shape[:1] for key, array in batch.items() if key != "image"):
            raise ValueError(f"it does not have one label and name for each of its {len(pixels)} images")
        for label, (_, classes) in kind.labels.items():
            if batch[label].dtype.kind not in "iu" or not 0 <= batch[label].min() <= batch[label].max() < classes:
                raise ValueError(f"a {label} is no integer from 0 to {classes - 1}")
            batch[label] = batch[label].astype(np.int64)
    except ValueError as error:
        raise CorruptRecordError(f"this is not a sound {kind.title} batch: {error}", Place(name)) from None
    return {**batch, "image": pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)}


def _binary(kind: _Kind, data: bytes) -> dict[str, np.ndarray]:
    size = len(kind.labels) + _PIXELS
    if len(data) % size:
        raise ValueError(f"its {len(data)} bytes are no whole number of records of {size}")
    rows = np.frombuffer(data, np.uint8).reshape(-1, size)
    return {"image": rows[:, -_PIXELS:], **dict(zip(kind.labels, rows.T))}


def _python(kind: _Kind, content: dict[str, Any]) -> dict[str, np.ndarray]:
    keys = {"image": "data", **{label: key for label, (key, _) in kind.labels.items()}}
    if missing := [key for key in keys.values() if key not in content]:
        raise ValueError(f"it lacks the keys {missing}")
    if not isinstance(content["data"], np.ndarray):
        raise ValueError("its data is not an array")
    batch = {name: _array(content[key]) for name, key in keys.items()}
    if isinstance(names := content.get("filenames"), list):
        batch["file_name"] = objects([name.decode() if isinstance(name, bytes) else str(name) for name in names])
    return batch


def _array(value: Any) -> np.ndarray:
    if isinstance(value, list) and not all(type(item) is int for item in value):
        raise ValueError("a label is no integer")
    return np.asarray(value)
