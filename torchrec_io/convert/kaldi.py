"""Kaldi archives and transcripts to sequence records and a text file that lines up with them."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._support.progress import progress_bar
from ..errors import Place, RecordError, SchemaError
from ..formats.kaldi.ark import read_archive
from ..formats.kaldi.opennmt import as_matrix, as_record, open_writer
from ..formats.text.lines import TextLineSource
from ..storage.atomic import PendingFiles
from ..storage.paths import NOT_DATA, Files, find_files

_BLANKS = re.compile(r"[ \t]+")


class ConvertedSpeech(NamedTuple):
    """The paths that were written, and how many utterances each holds."""

    records: str
    text: str | None
    num_records: int


def ark_to_records(
    ark: Files,
    out: str | os.PathLike[str],
    txt: Files | None = None,
    compression: str | None = None,
    *,
    encoding: str = "utf-8",
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> ConvertedSpeech:
    """Convert Kaldi archives (text, binary or compressed) to `<out>.records`, in their order and with their ids.

    Nothing is written if anything is wrong, such as an id that is repeated or is on one side only.

    Args:
        ark: a path, a glob, a directory or a list of those. It is never a Kaldi specifier or a command.
        txt: transcripts, one `id token token ...` a line, in any order. Line i of `<out>.txt` is then record i's.
        compression: `"gzip"` writes `<out>.records.gz`.
        encoding: of the transcripts. The output is UTF-8.

    Example:
        >>> np.savetxt("feats.ark", ["utt1 [", "1 2", "3 4 ]"], "%s")
        >>> rio.convert.ark_to_records("feats.ark", "speech")
        ConvertedSpeech(records='speech.records', text=None, num_records=1)
    """
    archives, prefix = find_files(ark, (*NOT_DATA, "*.scp"), storage_options), os.path.expanduser(out)
    lines = None if txt is None else TextLineSource(txt, encoding=encoding, storage_options=storage_options)
    text_path = None if lines is None else f"{prefix}.txt"
    inputs = {os.path.realpath(file.path) for file in (*archives, *(lines.files if lines else ()))}
    for path in (text_path, f"{prefix}.records", f"{prefix}.records.gz"):
        if path and os.path.realpath(path) in inputs:
            raise ValueError(f"{path!r} is an input, so it cannot be written; choose another `out`")
    transcripts = {} if lines is None else _transcripts(lines)
    done, depth = dict[str, Place](), 0
    with (
        PendingFiles([text_path], overwrite) if text_path else contextlib.nullcontext() as text,
        open_writer(f"{prefix}.records", compression, overwrite) as writer,
        progress_bar("Converting", len(transcripts) or None, " utterances") as progress,
    ):
        for key, matrix, place in (entry for archive in archives for entry in read_archive(archive)):
            if done.setdefault(key, place) is not place:
                raise RecordError(f"utterance {key!r} is also at {done[key]}", place)
            if lines and key not in transcripts:
                raise RecordError(f"utterance {key!r} has no transcript{_unused(transcripts, done)}", place)
            try:
                writer.write(as_record(as_matrix(matrix, depth), key))
            except SchemaError as error:
                raise SchemaError(f"utterance {key!r}: {error.cause}", place) from None
            depth = matrix.shape[1] if len(matrix) else depth
            progress.update()
        if lines and text:
            if spare := [key for key in transcripts if key not in done]:
                cause = f"utterance {spare[0]!r} is in no archive ({len(spare)} of the transcripts are in none)"
                raise RecordError(cause, lines.place(transcripts[spare[0]][0]))
            text.write("".join(f"{transcripts[key][1]}\n" for key in done).encode())
    return ConvertedSpeech(writer.path, text_path, len(done))


def _transcripts(lines: TextLineSource) -> dict[str, tuple[int, str]]:
    """By id, the number of its line and its tokens between single spaces."""
    found: dict[str, tuple[int, str]] = {}
    blocks = (lines.read(ids)["text"].rows() for ids in lines.blocks("Reading transcripts"))
    for number, line in enumerate(itertools.chain.from_iterable(blocks)):
        if words := line.split(maxsplit=1):
            if words[0] in found:
                raise RecordError(
                    f"utterance {words[0]!r} is also at {lines.place(found[words[0]][0])}", lines.place(number)
                )
            found[words[0]] = number, _BLANKS.sub(" ", "".join(words[1:])).strip()
    return found


def _unused(transcripts: Mapping[str, Any], done: Mapping[str, Any]) -> str:
    """A hint, since ids that are spelled differently are the usual cause."""
    return next((f"; the transcripts have ids such as {key!r}" for key in transcripts if key not in done), "")
