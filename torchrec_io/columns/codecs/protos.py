"""TensorFlow's Example and TensorProto messages, in a private pool so that TensorFlow can be imported beside them."""

from __future__ import annotations

import functools
from typing import Any

# Each field is (name, number, type), with a * on the type if it repeats.
_MESSAGES: dict[str, list[tuple[str, int, str]]] = {
    "BytesList": [("value", 1, "bytes*")],
    "FloatList": [("value", 1, "float*")],
    "Int64List": [("value", 1, "int64*")],
    "Feature": [("bytes_list", 1, "BytesList"), ("float_list", 2, "FloatList"), ("int64_list", 3, "Int64List")],
    "FeatureList": [("feature", 1, "Feature*")],
    "Features": [("feature", 1, "Features.FeatureEntry*")],
    "Features.FeatureEntry": [("key", 1, "string"), ("value", 2, "Feature")],
    "FeatureLists": [("feature_list", 1, "FeatureLists.FeatureListEntry*")],
    "FeatureLists.FeatureListEntry": [("key", 1, "string"), ("value", 2, "FeatureList")],
    "SequenceExample": [("context", 1, "Features"), ("feature_lists", 2, "FeatureLists")],
    "Dim": [("size", 1, "int64")],
    "TensorShape": [("dim", 2, "Dim*")],
    "TensorProto": [
        ("dtype", 1, "int32"),
        ("tensor_shape", 2, "TensorShape"),
        ("tensor_content", 4, "bytes"),
        ("float_val", 5, "float*"),
        ("double_val", 6, "double*"),
        ("int_val", 7, "int32*"),
        ("string_val", 8, "bytes*"),
        ("scomplex_val", 9, "float*"),
        ("int64_val", 10, "int64*"),
        ("bool_val", 11, "bool*"),
        ("dcomplex_val", 12, "double*"),
        ("half_val", 13, "int32*"),
        ("uint32_val", 16, "uint32*"),
        ("uint64_val", 17, "uint64*"),
    ],
}


def message(name: str, **fields: Any) -> Any:
    """A new message. An Example is a SequenceExample with no feature lists."""
    return _classes()[f"torchrec_io.{name}"](**fields)


def parse(name: str, payload: Any) -> Any:
    """The message in `payload`, or None if it is not one."""
    from google.protobuf.message import DecodeError

    parsed = message(name)
    try:
        parsed.ParseFromString(bytes(payload))
    except (DecodeError, UnicodeDecodeError):
        return None
    return parsed


@functools.cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="torchrec_io.proto", package="torchrec_io", syntax="proto3")
    made: dict[str, Any] = {}
    for name, fields in _MESSAGES.items():
        parent, _, own = name.rpartition(".")
        described = made[name] = (made[parent].nested_type if parent else file.message_type).add(name=own)
        if parent:
            described.options.map_entry = True
        for field_name, number, spelled in fields:
            field = described.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if spelled.endswith("*") else field.LABEL_OPTIONAL
            kind = spelled.rstrip("*")
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".torchrec_io.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    made["Feature"].oneof_decl.add(name="kind")
    for field in made["Feature"].field:
        field.oneof_index = 0
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
