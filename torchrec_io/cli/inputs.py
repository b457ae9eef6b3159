"""From a command's arguments to a source."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import click

from .._support.lazy import lazy
from ..sources.base import Source
from ..storage.paths import find_files
from .detection import detect

_SOURCES = {
    "tfrecord": "torchrec_io.formats.tfrecord.source:TFRecordSource.open",
    "mindrecord": "torchrec_io.formats.mindrecord.source:MindRecordSource.open",
    "arrayrecord": "torchrec_io.formats.arrayrecord.source:ArrayRecordSource.open",
    "tfds": "torchrec_io.formats.tfds.source:TFDSSource.open",
    "csv": "torchrec_io.formats.text.csv:CsvSource",
    "libsvm": "torchrec_io.formats.text.libsvm:LibSVMSource",
    "text": "torchrec_io.formats.text.lines:TextLineSource",
    "kaldi": "torchrec_io.formats.kaldi.source:KaldiSource.open",
}


@dataclass(frozen=True)
class Input:
    files: tuple[str, ...]
    format: str | None
    split: str | None
    options: dict[str, Any]
    storage_options: dict[str, Any]
    features: str | None = None
    raw: bool = False
    index: str | None = None

    @lazy
    def kind(self) -> str:
        if self.raw and not self.format:
            with contextlib.suppress(OSError, ValueError):  # The reader says what is wrong.
                if detect(self.files, self.storage_options) == "arrayrecord":
                    return "arrayrecord"
            return "tfrecord"
        return self.format or ("tfds" if self.split else detect(self.files, self.storage_options))

    @lazy
    def splits(self) -> dict[str, int]:
        """The records of each split, if this is a TFDS directory."""
        if self.kind != "tfds":
            return {}
        from ..formats.tfds.metadata import read_json
        from ..formats.tfds.splits import read_splits

        (info,) = find_files(f"{self.files[0].rstrip('/')}/dataset_info.json", (), self.storage_options)
        return {name: sum(s.records for s in shards) for name, shards in read_splits(read_json(info), info).items()}

    @lazy
    def incomplete(self) -> dict[str, str]:
        """Unless a split was chosen, why each that lacks a shard is left out. Often only some were downloaded."""
        found = {}
        for split in () if self.split else self.splits:
            try:
                replace(self, format="tfds", split=split).open()
            except FileNotFoundError as error:
                found[split] = f"the split {split!r} is incomplete and left out: {error}"
        return found

    def complete(self) -> Input:
        if self.kind != "tfds" or self.split:
            return self
        return replace(self, format="tfds", split="+".join(s for s in self.splits if s not in self.incomplete) or "all")

    def open(self) -> Source:
        if self.kind == "tfds" and self.files[1:]:
            raise click.UsageError("give one TFDS directory")
        if self.kind == "tfds" and not self.split:
            for problem in self.incomplete.values():
                warnings.warn(problem, stacklevel=1)
            return self.complete().open()
        opener = pkgutil.resolve_name(_SOURCES[self.kind])
        # Looking at the files needs no bound on their indices.
        return self.call(functools.partial(opener, num_features=None) if self.kind == "libsvm" else opener)

    def as_payloads(self) -> Input:
        return replace(self, format="arrayrecord" if self.kind == "arrayrecord" else "tfrecord", raw=True)

    def call(self, function: Callable[..., Any], *more: Any, **fixed: Any) -> Any:
        """Call a reader or converter with the files, then `more`, and the options, all of which it must know."""
        features = self.features and self.features.split(",")
        named = {"features": features, "raw": self.raw, "split": self.split, "storage_options": self.storage_options}
        named["index"] = self.index
        given = {**{name: value for name, value in named.items() if value}, **self.options}
        known = [name for name in list(inspect.signature(function).parameters)[1 + len(more) :] if name not in fixed]
        for name in given:
            if name not in known:
                raise click.UsageError(f"the format {self.kind} takes no {name!r}; it takes {', '.join(known)}")
        # One path opens a whole MindRecord set, and a path in a list only its own shard.
        return function(self.files if self.files[1:] else self.files[0], *more, **given, **fixed)
