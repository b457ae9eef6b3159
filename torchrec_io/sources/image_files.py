"""Reading a feature that has `encoding="image"` as the files that it would be decoded from."""

from __future__ import annotations

from ..features import Feature
from .base import Source
from .maps import Merging
from .naming import Renamed


def with_files(source: Source, name: str) -> Source | None:
    """The same records with this feature as bytes, if it is plain RGB that nothing on the way from the files uses."""
    feature = source.features[name]
    is_plain = not (feature.resize or feature.optional) and feature.default is None and feature.dtype == "uint8"
    if not (feature.encoding == "image" and is_plain and feature.shape[-1] in (3, None) and len(feature.shape) <= 4):
        return None
    files = Feature("bytes", feature.shape[:-3])
    if not source.method:
        return source.reading_as(name, files)
    if isinstance(source, Merging) and (not source.keeps(name) or name in (source.inputs or ())):
        return None
    old = name_before(source, name)
    parents = [with_files(parent, old) if old in parent.features else parent for parent in source.parents]
    if None in parents:
        return None
    _ = source.layout  # The copy shares all that has been worked out, so that no filter runs again.
    twin = object.__new__(type(source))
    vars(twin).update(vars(source), parents=tuple(parents), features={**source.features, name: files})
    vars(twin).pop("_from_files", None)  # A transform of another feature would go on reading the old parent.
    return twin


def name_before(source: Source, name: str) -> str:
    """What the source's parent calls a feature."""
    return source.old_names[name] if isinstance(source, Renamed) else name
