"""`Feature`: the type, shape and encoding of one named value of a record."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from ._support.lazy import lazy

if TYPE_CHECKING:
    import torch
    from numpy.typing import ArrayLike, DTypeLike

Shape: TypeAlias = "tuple[int | None, ...]"

ENCODINGS = ("raw", "zlib", "tensor", "image")


class _Inferred(int):
    """A default that inference chose. A `Feature` with one also equals the one that a user would write without it."""


@dataclass(frozen=True, repr=False, eq=False)
class Feature:
    """How to read one feature.

    Args:
        dtype: a NumPy or torch dtype or its name, `str` or `bytes`. A cast that would change an integer raises.
        shape: `()` for a scalar. `None` marks an axis that varies. A string names the feature that holds the shape.
        default: the value for records that lack the feature.
        encoding: how an array is stored in bytes: `"raw"` (little-endian), `"zlib"` (raw, compressed), `"tensor"`
            (a TensorProto) or `"image"` (a file such as a JPEG or PNG). The shape of an image is `(height, width,
            channels)`, by default `(None, None, 3)`, with one more axis in front for a sequence of them.
        optional: records may lack the feature. They get `default` (else 0, NaN or empty), and a bool
            `<name>_present` tells them apart. Inference gives optional signed integers the default -1.
        resize: stretch each image to the height and width in `shape`: True or `"bilinear"` (antialiased), or
            `"nearest"` for masks and depth.
        length: the feature that holds this one's length already, so that batches need no `<name>_length`.

    Example:
        >>> rio.Feature("float32", shape=(None, 80))
        Feature('float32', shape=(None, 80))
    """

    dtype: Any
    shape: Any = ()
    default: Any = None
    encoding: str | None = None
    optional: bool = False
    resize: Any = None
    length: str | None = None

    if TYPE_CHECKING:  # The fields hold what these become.

        def __init__(
            self,
            dtype: DTypeLike | torch.dtype,
            shape: Sequence[int | None] | int | str | None = (),
            default: ArrayLike | None = None,
            encoding: str | None = None,
            optional: bool = False,
            resize: bool | str | None = None,
            length: str | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        object.__setattr__(self, "shape", _checked_shape(self.shape))
        object.__setattr__(self, "default", _frozen(self.default))
        if self.encoding not in (None, *ENCODINGS):
            raise ValueError(f"encoding must be one of {ENCODINGS} or None, not {self.encoding!r}")
        if self.is_text and self.encoding not in (None, "tensor"):
            raise ValueError(f"encoding {self.encoding!r} needs a numeric dtype, not {self.dtype}")
        if self.encoding == "image" or self.resize is not None:
            self._settle_image()
        if not (self.encoding or self.is_ragged or isinstance(self.shape, str)) and self.shape.count(None) > 1:
            raise ValueError(f"shape {self.shape} cannot be worked out from a count of values; name a shape feature")
        if self.default is not None:
            _ = self.filler

    def _settle_image(self) -> None:
        if self.resize not in (None, False, True, "bilinear", "nearest"):
            raise ValueError(f"resize must be True, 'bilinear' or 'nearest' (the size goes in shape): {self.resize!r}")
        object.__setattr__(self, "resize", "bilinear" if self.resize is True else self.resize or None)
        if self.encoding != "image":
            if self.resize:
                raise ValueError("resize goes with encoding='image'")
            return
        object.__setattr__(self, "shape", shape := self.shape or (None, None, 3))
        if isinstance(shape, str) or len(shape) < 3 or shape[-1] not in (None, 1, 2, 3, 4) or 0 in shape[-3:]:
            raise ValueError(f"the shape of an image is (height, width, channels) with 1 to 4 channels, not {shape!r}")
        if self.resize and None in shape[-3:-1]:
            raise ValueError(f"resize needs a height and a width, but the shape is {shape}")
        if self.resize == "bilinear" and self.dtype != "uint8":
            raise ValueError(f"bilinear resizing gives uint8, not {self.dtype}; use resize='nearest' or cast in a map")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Feature):
            return NotImplemented
        is_unstated = {type(self.default), type(other.default)} == {_Inferred, type(None)}
        return self._described == other._described and (is_unstated or (self.default,) == (other.default,))

    def __hash__(self) -> int:
        return hash(self._described)

    @lazy
    def _described(self) -> tuple[Any, ...]:
        return self.dtype, self.shape, self.encoding, self.optional, self.resize, self.length

    def __repr__(self) -> str:
        chosen = [(f.name, getattr(self, f.name)) for f in fields(self)[1:] if getattr(self, f.name) != f.default]
        return f"Feature({', '.join([repr(self.dtype), *(f'{name}={_code(value)}' for name, value in chosen)])})"

    def cannot_hold(self, value: Any) -> str:
        """The cause of an error for a NumPy value that a cast would change."""
        return f"holds the {value.dtype} value {value}, which {self.dtype} cannot hold"

    @lazy
    def is_text(self) -> bool:
        """Whether values are `str` or `bytes`."""
        return self.dtype in ("str", "bytes")

    @lazy
    def is_fixed(self) -> bool:
        return not isinstance(self.shape, str) and None not in self.shape

    @lazy
    def is_ragged(self) -> bool:
        """Whether a record holds steps of unequal width, which it gives as a list."""
        if self.encoding and not (self.is_shaped_by_steps and None not in self.shape[self.depth :]):
            return False
        return self.shape[:2] == (None, None)

    @lazy
    def is_shaped_by_steps(self) -> bool:
        """Whether a count of values leaves the shape open, so that each bytes value has to be one step."""
        return self.encoding in ("raw", "zlib") and not isinstance(self.shape, str) and self.shape.count(None) > 1

    @lazy
    def is_irregular(self) -> bool:
        """Whether a record holds one array that may vary in an axis other than the first."""
        return isinstance(self.shape, str) or (None in self.shape[1:] and not self.is_ragged)

    @lazy
    def depth(self) -> int:
        """How many axes vary before the first that does not."""
        return next((axis for axis, n in enumerate(self.shape) if n is not None), len(self.shape))

    @lazy
    def unit(self) -> int:
        """The product of the axes that do not vary."""
        return 1 if isinstance(self.shape, str) else math.prod(n for n in self.shape if n is not None)

    @lazy
    def numpy_dtype(self) -> np.dtype:
        """The dtype in records. NumPy has no bfloat16, so it is held as float32 until it is batched."""
        return np.dtype(object if self.is_text else "float32" if self.dtype == "bfloat16" else self.dtype)

    @lazy
    def filler(self) -> np.ndarray:
        """The values, in one axis, that stand in for a missing feature."""
        default = self.default
        if default is None:
            blank = {"str": "", "bytes": b""}.get(self.dtype, math.nan if self.numpy_dtype.kind in "fc" else 0)
            default = blank if self.is_fixed else ()
        given = np.array(default, object if self.is_text else None).ravel()
        if self.is_text:
            if not all(isinstance(value, str | bytes) for value in given):
                raise ValueError(f"default {default!r} is not {self.dtype}")
            encoded = [value.encode() if isinstance(value, str) else value for value in given]
            values = np.array([value.decode() for value in encoded] if self.dtype == "str" else encoded, object)
        else:
            if given.dtype.kind not in "biufc":
                raise ValueError(f"default {default!r} is not a number")
            values, changed = cast(given, self.numpy_dtype)
            if changed >= 0:
                raise ValueError(f"default {default!r} does not fit {self.dtype}")
        if len(values) == 1:
            return values.repeat(self.unit)
        if len(values) != self.unit and (self.is_fixed or len(values) % max(self.unit, 1)):
            raise ValueError(f"default {default!r} does not fit shape {self.shape}")
        return values


class Schema(dict[str, Feature]):
    """Features by name, which print one a line as code."""

    def __repr__(self) -> str:
        return "".join(
            ["{", *(f"\n    {name!r}: {feature!r}," for name, feature in self.items()), "\n" * bool(self), "}"]
        )


FeatureSpec: TypeAlias = "Iterable[str] | Mapping[str | EllipsisType, Feature | EllipsisType] | None"


class Request(NamedTuple):
    """A `features` argument: the names asked for, each with its `Feature` or None to infer it."""

    named: dict[str, Feature | None]
    rest: bool

    @classmethod
    def parse(cls, spec: FeatureSpec) -> Request:
        if spec is None:
            return cls({}, True)
        entries: dict[Any, Any] = dict(spec) if isinstance(spec, Mapping) else dict.fromkeys(as_names(spec), ...)
        rest = entries.pop(..., None) is not None
        for name, feature in entries.items():
            if not isinstance(name, str) or not isinstance(feature, Feature | EllipsisType):
                raise TypeError(f"features must map names to Feature(...), but it has {name!r}: {feature!r}")
        if not entries and not rest:
            raise ValueError("features is empty; pass None to read every feature")
        return cls({name: None if feature is ... else feature for name, feature in entries.items()}, rest)

    def names(self, available: Iterable[str]) -> list[str]:
        """The names to read: those asked for, then the rest of `available` if it is wanted."""
        return [*self.named, *(name for name in available if self.rest and name not in self.named)]


def as_names(names: Iterable[Any]) -> tuple[Any, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def dtype_name(dtype: Any) -> str:
    name = dtype.__name__ if dtype in (str, bytes) else str(dtype).removeprefix("torch.")
    if name in ("str", "bytes", "bfloat16"):
        return name
    try:
        found = np.dtype(name if str(dtype).startswith("torch.") else dtype)
    except TypeError:
        found = None
    if found is None or dtype is None or found.kind not in "biufc":
        raise TypeError(f"dtype must be a numeric NumPy or torch dtype, str or bytes, not {dtype!r}")
    if found.byteorder == ">":
        raise TypeError(f"big-endian dtypes such as {dtype!r} are not supported")
    return found.name


def cast(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, int]:
    """`values` as `dtype`, and the flat index of the first that the cast changed (or -1). Floats may be rounded."""
    if values.dtype == dtype:
        return values, -1
    if values.dtype.kind == "c" and dtype.kind != "c":
        result, changed_at = cast(values.real, dtype)
        return result, int((values.imag != 0).argmax()) if values.imag.any() else changed_at
    if values.dtype.kind in "iu" and dtype.kind in "iu" and values.size:
        if np.iinfo(dtype).min <= int(values.min()) and int(values.max()) <= np.iinfo(dtype).max:
            return values.astype(dtype), -1
    with np.errstate(invalid="ignore", over="ignore"):
        result = values.astype(dtype)
        if values.dtype.kind in "fc" and dtype.kind in "fc":
            changed = np.isinf(result) & ~np.isinf(values)
        else:
            changed = (result != values) | (result.real.astype(values.dtype) != values)
    return result, int(changed.argmax()) if changed.any() else -1


def inferred(feature: Feature) -> Feature:
    """A feature that the user did not describe. A missing integer is -1 where it can be, since 0 is a class."""
    is_label = feature.optional and feature.is_fixed and feature.numpy_dtype.kind == "i"
    return replace(feature, default=_Inferred(-1)) if is_label else feature


def unify(a: Feature, b: Feature) -> Feature | None:
    """A feature that describes the decoded values of both, if there is one."""
    if a == b:
        return a
    if a.dtype != b.dtype or isinstance(a.shape, str) or isinstance(b.shape, str):
        return None
    if a.shape == b.shape and a.is_ragged == b.is_ragged:
        return replace(a, optional=True, default=b.default) if b.optional and not a.optional else a
    if a.shape[1:] == b.shape[1:] and None not in a.shape[1:]:
        return Feature(a.dtype, (None, *a.shape[1:]))
    return None


def _checked_shape(shape: Any) -> Shape | str:
    if isinstance(shape, str):
        return shape
    axes = shape if isinstance(shape, Iterable) else [shape]
    checked = tuple(None if n is None or n == -1 else operator.index(n) for n in axes)
    if any(n is not None and n < 0 for n in checked):
        raise ValueError(f"shape {shape!r} has a negative axis")
    return checked


def _frozen(value: Any) -> Any:
    """Nested tuples of Python values, which compare, hash and print as code."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _code(value: Any) -> str:
    """`repr`, except that NaN and the infinities can be evaluated too."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_code, value))}{',' * (len(value) == 1)})"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def feature_like(value: Any) -> Feature:
    """The feature that one value suggests, with every axis free to vary. What is no array or string shows as bytes."""
    axes = 0
    while isinstance(value, list) and value:
        value, axes = value[0], axes + 1
    try:
        array = value if hasattr(value, "dtype") and not isinstance(value, str | bytes) else np.asarray(value)
        dtype, axes = dtype_name(array.dtype), axes + array.ndim
    except (TypeError, ValueError):
        dtype, axes = "str" if isinstance(value, str) else "bytes", axes + getattr(value, "ndim", 0)
    return Feature(dtype, (None,) * axes)
