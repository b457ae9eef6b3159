"""`convert`."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import NamedTuple

import click

from ..explore.tables import counted
from ..sources.naming import Renamed
from .detection import detect_download
from .inputs import Input
from .output import near, say, write_json

_CONVERTERS = {"mnist": "mnist", "cifar10": "cifar10", "cifar100": "cifar100", "images": "image_folder"}


class Target(NamedTuple):
    """What to write, as the options give it."""

    path: str
    to: str | None
    shards: int
    compress: str | None
    overwrite: bool

    @property
    def format(self) -> str:
        return self.to or ("mindrecord" if "mindrecord" in os.path.basename(self.path).lower() else "tfrecord")

    @property
    def compression(self) -> str | None:
        chosen = self.compress or ("gzip" if self.path.endswith(".gz") else "none")
        return None if chosen == "none" else chosen


def convert(given: Input, target: Target, rename: dict[str, str], as_json: bool) -> None:
    from .. import convert as converters

    if not given.format and len(given.files) == 1:
        given = replace(given, format=detect_download(given.files[0]))
    if target.compression and target.format == "mindrecord":
        raise click.UsageError("MindRecord files cannot be compressed")
    if given.kind in _CONVERTERS:
        _refuse(given, {"several inputs": given.files[1:], "--compression": target.compression, "--rename": rename})
        converter = getattr(converters, _CONVERTERS[given.kind])
        paths, count, _ = given.call(converter, target.path, target.format, target.shards, target.overwrite)
    elif given.kind == "kaldi":
        _refuse(given, {"MindRecord": target.format != "tfrecord", "--shards": target.shards > 1, "--rename": rename})
        prefix = target.path.removesuffix(".gz").removesuffix(".records")
        done = given.call(converters.ark_to_records, prefix, compression=target.compression, overwrite=target.overwrite)
        paths, count = list(filter(None, [done.records, done.text])), done.num_records
    else:
        if not given.split and len(given.splits) > 1:
            raise click.UsageError(f"choose a --split of {', '.join(given.splits)}, or all")
        is_copy = given.kind == target.format == "tfrecord" and not (rename or given.features)
        source = (given.as_payloads() if is_copy else given).open()
        source = Renamed(source, rename) if rename else source
        if target.format == "tfrecord":
            written = converters.to_tfrecord(source, target.path, target.shards, target.compression, target.overwrite)
        else:
            written = converters.to_mindrecord(source, target.path, target.shards, target.overwrite)
        paths, count = written.paths, written.num_records
    if as_json:
        write_json([{"format": target.format, "records": count, "paths": list(map(os.path.abspath, paths))}])
    else:
        names = [near(path) for path in paths] if len(paths) <= 2 else [near(paths[0]), "…", near(paths[-1])]
        say(f"Wrote {counted(count, 'record')} to {', '.join(names)}")


def _refuse(given: Input, asked: dict[str, object]) -> None:
    for what in filter(asked.get, asked):
        raise click.UsageError(f"{what} cannot go with the format {given.kind}; convert once without, then again")
