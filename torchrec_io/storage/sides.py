"""Telling data files from the markers, metadata and indexes that lie beside them."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .._support.threads import REQUESTS, in_threads
from .datafile import DataFile

_NEVER_DATA = (
    *(".*", "Thumbs.db", "*.crc", "*.md5", "*.sha256", "*.lock", "*.idx", "*.tfindex", "*.tfidx"),
    *("_SUCCESS", "_metadata", "_common_metadata", "*_$folder$", "*._COPYING_"),  # Spark and Hadoop.
    *("_started_[0-9]*", "_committed_[0-9]*", "_committed_vacuum*"),  # Databricks.
    *("stats_tfrecord", "FeatureStats.*", "FeatureStats-*-of-*", "*schema.pb", "*stats.pb"),  # TFX and Scio.
)
_SIDE_FOLDERS = (
    *("_temporary", "_spark_metadata", "_delta_log", "_logs", "beam-temp-*", "temp-beam-*"),
    *("transform_fn", "transformed_metadata", "__MACOSX"),
)

NOT_DATA = (
    *_NEVER_DATA,
    *(stem + suffix for stem in ("README", "LICENSE") for suffix in ("", ".txt", ".rst", ".html", ".pdf")),
    *("LICENSE-MIT", "LICENSE-APACHE", "LICENSE-[0-9].[0-9]*", "_SUCCESS.*"),
    *("*.md", "*.json", "*.yaml", "*.yml", "*.index", "*.pb", "schema.pbtxt", "anomalies.pbtxt"),
)
"""Names that a directory or a glob passes over in any format."""

NOT_RECORDS = (
    *NOT_DATA,
    *("README*", "LICENSE*", "_*", "*.txt", "*.csv", "*.tsv", "*.db", "*.py", "*.log", "*.pbtxt", "*.spec"),
)
"""The same for binary formats, which can tell their data by its content whatever its name."""


class Sides(NamedTuple):
    """Files with these `names` are passed over, unless `is_data` finds that they hold the format's records."""

    names: Sequence[str]
    is_data: Callable[[DataFile], bool] | None = None
    folders: Sequence[str] = _SIDE_FOLDERS

    def unless_asked(self, pattern: str) -> Sides:
        """A pattern such as "*.json" asks for those names, so they are not passed over."""
        *folders, name = pattern.split("/")
        return self._replace(
            names=[side for side in self.names if not fnmatch.fnmatchcase(name, side)],
            folders=[side for side in self.folders if not fnmatch.filter(folders, side)],
        )

    def data_among(self, paths: Sequence[str], spelled: str, file_at: Callable[[str], DataFile]) -> list[str]:
        """The data files among the files that a directory or a glob has given."""
        is_aside, is_named = _matcher(self.folders), _matcher(self.names)
        own, folders = set(os.path.expanduser(spelled).split("/")), {os.path.dirname(path) for path in paths}
        aside = {folder for folder in folders if any(map(is_aside, set(folder.split("/")) - own))}
        paths = [path for path in paths if os.path.dirname(path) not in aside]
        named = {path for path in paths if is_named(os.path.basename(path))}
        if (is_data := self.is_data) and named:
            is_never, known = _matcher(_NEVER_DATA), set(paths)

            def holds_data(path: str) -> bool:
                stem, extension = os.path.splitext(path)
                if is_never(os.path.basename(path)) or (extension and stem in known):  # As `x.db` is beside `x`.
                    return False
                try:
                    return is_data(file_at(path))
                except (FileNotFoundError, PermissionError, ValueError):
                    return False

            doubtful = sorted(named)
            held = in_threads(holds_data, doubtful, REQUESTS * ("://" in spelled))
            named = {path for path, holds in zip(doubtful, held) if not holds}
        return [path for path in paths if path not in named]


def _matcher(patterns: Iterable[str]) -> Callable[[str], Any]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match
