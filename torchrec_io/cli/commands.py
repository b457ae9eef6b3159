"""The commands and their options. Each imports its work when it runs, which keeps `--help` quick."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import click

from .. import __version__
from .program import Program

FORMATS = ("tfrecord", "mindrecord", "arrayrecord", "tfds", "csv", "libsvm", "text", "kaldi")
CONVERTED = ("mnist", "cifar10", "cifar100", "images")

Decorator = Callable[[Any], Any]


def _pairs(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in pair for pair in given):
        raise click.BadParameter(f"write it as {option.metavar}")
    return dict(pair.split("=", 1) for pair in given)


def _arguments(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    """Values are JSON or Python's None, True and False; anything else is text."""

    def parsed(text: str) -> Any:
        try:
            return json.loads(text, parse_constant=str)
        except ValueError:
            return {"None": None, "True": True, "False": False, "\\t": "\t"}.get(text, text)

    return {name: parsed(text) for name, text in _pairs(context, option, given).items()}


def _named_values(*names: str, help: str) -> Decorator:
    return click.option(*names, multiple=True, metavar="NAME=VALUE", callback=_arguments, help=help)


_storage = _named_values("--storage-option", "storage_options", help="An option for fsspec, such as anon=true.")
_json = click.option("--json", "as_json", is_flag=True, help="Write one JSON object.")
_features = click.option("--features", metavar="A,B", help="Read only these features.")
_raw = click.option("--raw", is_flag=True, help="Take TFRecord or ArrayRecord payloads as bytes.")
_overwrite = click.option("--overwrite", is_flag=True, help="Replace files that exist.")
_compression = click.option(
    "--compression", type=click.Choice(["none", "gzip", "zlib"]), help="For TFRecord. By default gzip for a .gz name."
)


def _reads(formats: tuple[str, ...] = FORMATS) -> Decorator:
    """The arguments that make an `Input`."""

    def decorate(command: Any) -> Any:
        for add in (
            _storage,
            click.option("--index", metavar="PATH", help="A saved index that is not beside the data."),
            _named_values("-o", "--option", "options", help="An argument of the format's dataset, such as skip=1."),
            click.option("--split", help="For TFDS, such as 'train[:10%]'. By default, all splits."),
            click.option("--format", type=click.Choice(formats), help="By default, found from the files."),
            click.argument("files", nargs=-1, required=True),
        ):
            command = add(command)
        return command

    return decorate


@click.group(cls=Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
@click.option("--traceback", is_flag=True, help="Show where in the code an error came from.")
def main(traceback: bool) -> None:
    """Look at, check and convert TFRecord, MindRecord, ArrayRecord and text files.

    FILES are paths, directories, globs, NAME@N or URLs.
    """


@main.command()
@_reads()
@_features
@_raw
@click.option("--stats", is_flag=True, help="Add statistics for each feature, from a sample.")
@_json
def inspect(stats: bool, as_json: bool, **given: Any) -> None:
    """Show the files, the schema and the first records."""
    from . import inputs, reading

    reading.inspect(inputs.Input(**given), stats, as_json)


@main.command()
@_reads()
@click.option("-n", "count", type=click.IntRange(0), default=5, show_default=True, help="How many records.")
@_features
@_raw
@click.option("--base64", is_flag=True, help='Write all bytes as {"base64": ...}, even those that are text.')
@click.option("--json", is_flag=True, expose_value=False, hidden=True)
def head(count: int, base64: bool, **given: Any) -> None:
    """Write the first records as JSON lines."""
    from . import inputs, reading

    reading.head(inputs.Input(**given), count, base64)


@main.command()
@_reads()
@_json
def count(as_json: bool, **given: Any) -> None:
    """Count the records."""
    from . import inputs, reading

    reading.count(inputs.Input(**given), as_json)


@main.command()
@_reads()
@_json
def verify(as_json: bool, **given: Any) -> None:
    """Report every damaged record, and exit with 1 if there is one."""
    from . import damage, inputs

    damage.verify(inputs.Input(**given), as_json)


@main.command()
@_reads()
@_features
@_raw
@click.option("--save", is_flag=True, help="Also save it beside the data, for other machines.")
@click.option("--save-to", metavar="PATH", help="Save it in this file or folder instead, local or a URL.")
@_json
def index(save: bool, save_to: str | None, as_json: bool, **given: Any) -> None:
    """Build the index now, so that training starts at once."""
    from . import inputs, reading

    reading.index(inputs.Input(**given), save or save_to is not None, save_to, as_json)


@main.command()
@_reads(FORMATS + CONVERTED)
@click.argument("output")
@click.option("--to", type=click.Choice(FORMATS[:2]), help="By default TFRecord, unless the name has 'mindrecord'.")
@click.option("--shards", type=click.IntRange(1), default=1, help="How many files to write.")
@_compression
@_features
@click.option("--rename", multiple=True, metavar="OLD=NEW", callback=_pairs, help="Give a feature another name.")
@_overwrite
@_json
def convert(
    output: str,
    to: str | None,
    shards: int,
    compression: str | None,
    rename: dict[str, str],
    overwrite: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Write the records as TFRecord or MindRecord; reshard or compress them."""
    from . import converting, inputs

    target = converting.Target(output, to, shards, compression, overwrite)
    converting.convert(inputs.Input(**given), target, rename, as_json)


@main.command()
@click.argument("file")
@click.argument("output")
@_compression
@_overwrite
@_storage
@_json
def salvage(
    file: str, output: str, compression: str | None, overwrite: bool, storage_options: dict[str, Any], as_json: bool
) -> None:
    """Copy the intact records of a damaged TFRecord file to a new one."""
    from . import converting, damage

    damage.salvage(file, storage_options, converting.Target(output, "tfrecord", 1, compression, overwrite), as_json)


@main.command()
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@_json
def cache(action: str, as_json: bool) -> None:
    """Show or clear the cache of indexes and copies."""
    from . import caching

    (caching.show if action == "show" else caching.clear)(as_json)
