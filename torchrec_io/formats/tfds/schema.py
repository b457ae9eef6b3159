"""`features.json`, in any of its three spellings, as a flat list of leaves."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...features import Shape, dtype_name
from .metadata import field, integer

_ENCODINGS = {"none": None, "bytes": "raw", "zlib": "zlib"}
_MAX_AXES = 16
# The field that holds each class's settings in the newest spelling, which subclasses use too.
_KINDS = {
    "FeaturesDict": "features_dict",
    "Sequence": "sequence",
    "Dataset": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Text": "text",
    "ClassLabel": "class_label",
    "Image": "image",
    "LabeledImage": "image",
    "Video": "video",
    "Audio": "audio",
    "BBoxFeature": "bounding_box",
    "Translation": "translation",
    "TranslationVariableLanguages": "translation",
}


class Leaf(NamedTuple):
    """Items of one type, inside a sequence for each of `lengths`.

    Attributes:
        labels: the stem of the name of its labels file.
        classes: how many classes it has, if it is a class label or a labelled image.
        unreadable: why it cannot be read, if it cannot.
    """

    name: str = ""
    dtype: str = "bytes"
    shape: Shape = ()
    encoding: str | None = None
    lengths: Shape = ()
    optional: bool = False
    resize: str | None = None
    labels: str = ""
    classes: int | None = None
    unreadable: str | None = None

    def child(self, key: str) -> Leaf:
        labels = "-".join(filter(None, [self.labels, key.replace("/", ".")]))
        return self._replace(name=f"{self.name}/{key}" if self.name else key, labels=labels)

    def repeated(self, length: int | None) -> Leaf:
        if len(self.lengths) >= _MAX_AXES:
            raise ValueError(f"sequences are nested more than {_MAX_AXES} deep")
        return self._replace(lengths=(*self.lengths, length))


def leaves(node: Any, at: Leaf = Leaf()) -> Iterator[Leaf]:  # noqa: B008
    """Content that TFDS would not write raises one of Python's usual errors."""
    kind, class_name, content, is_proto = _open(node)
    if kind == "features_dict":
        for key, child in sorted((content.get("features", {}) if is_proto else content).items()):
            yield from leaves(child, at.child(key))
    elif kind == "sequence":
        yield from leaves(content["feature"], at.repeated(_axis(content.get("length", 0))))
    elif kind == "translation":
        if "Variable" in class_name or field(content, "variable_languages_per_example"):
            yield from (at.child(key).repeated(None)._replace(dtype="str") for key in ("language", "translation"))
        else:
            yield from (at.child(key)._replace(dtype="str") for key in sorted(content["languages"]))
    elif kind == "text":
        yield at._replace(dtype="int64", shape=(None,)) if "use_encoder" in content else at._replace(dtype="str")
    elif kind == "class_label":
        yield at._replace(dtype="int64", classes=max(integer(field(content, "num_classes", 0)), 0))
    elif kind == "bounding_box":
        yield at._replace(dtype="float32", shape=(4,))
    elif kind in ("image", "video"):
        shape = _shape(content["shape"])
        at = at.repeated(shape[0]) if kind == "video" else at
        classes = field(content.get("label", {}), "num_classes") or content.get("labels")
        at = at._replace(classes=integer(classes)) if classes else at
        yield at._replace(dtype=_dtype(content.get("dtype", "uint8")), shape=shape[-3:], encoding="image")
    elif kind == "audio" and field(content, "lazy_decode"):
        yield at
    elif kind in ("tensor", "audio"):
        encoding, shape = _ENCODINGS[(content.get("encoding") or "none").lower()], _shape(content.get("shape", ()))
        at = at._replace(dtype=_dtype(content["dtype"]), optional=bool(content.get("optional")) and not at.lengths)
        if not encoding and shape.count(None) > (not at.lengths):
            at = at._replace(unreadable=f"has items of shape {shape}, whose sizes TFDS does not store")
        yield at._replace(shape=shape, encoding=encoding)
    else:
        yield at._replace(unreadable=f"is of the class {class_name!r}, which is not one of TFDS's own")


def _open(node: Any) -> tuple[str | None, str, Any, bool]:
    """A node's kind, class and settings, and whether those are a protobuf message."""
    class_name = (node["type"] if "type" in node else field(node, "python_class_name", "")).rpartition(".")[2]
    if "type" in node:
        content, is_proto = node["content"], bool(node.get("proto_cls"))
    elif kind := next((kind for kind in _KINDS.values() if field(node, kind) is not None), None):
        return kind, class_name, field(node, kind), True
    elif wrapped := field(node, "json_feature"):
        content, is_proto = wrapped["json"], False
    else:
        raise ValueError(f"a feature has the fields {list(node)}, none of which tells its type")
    return _KINDS.get(class_name), class_name, json.loads(content) if isinstance(content, str) else content, is_proto


def _axis(size: Any) -> int | None:
    return None if size is None or integer(size) < 0 else integer(size)


def _shape(shape: Any) -> Shape:
    axes = shape.get("dimensions", ()) if isinstance(shape, dict) else shape
    if len(axes) > _MAX_AXES:
        raise ValueError(f"a shape has more than {_MAX_AXES} axes")
    return tuple(map(_axis, axes))


def _dtype(name: str) -> str:
    return "bytes" if name in ("string", "object", "str") else dtype_name(str(name))
