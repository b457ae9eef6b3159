"""The transforms that crop, resize and decode images. Their geometry is torchvision's."""

from __future__ import annotations

import copy
import itertools
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from .._support.arguments import whole_number
from ..columns.blobs import Blobs
from ..columns.column import Column, objects, offsets_of
from ..columns.conform import conform
from ..columns.memory import empty
from ..columns.resampling import Span, resample
from ..columns.values import as_array
from ..errors import RowError, SchemaError
from ..features import Feature, feature_like
from .transformed import Transform

_FILES = (bytes, bytearray, memoryview)
_EMPTY_LIST = feature_like([])  # What is guessed if a map's first result is one.
_TRIES = 10
_LEAST_STEP = 2  # A JPEG is decoded at a reduced scale only if it still has so many pixels to each of the result's.


class _Resampling(Transform):
    """Shows a part of each image at another size. A row is one image, or a clip: a list or a stack of them."""

    is_stepwise = True

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"{type(self).__name__} takes the name of a feature first, not {name!r}")
        self._name, self.inputs, self.images, self._made = name, [name], [name], Feature("uint8")

    @abstractmethod
    def _size_for(self, height: Any, width: Any) -> tuple[Any, Any]:
        """The height and width of a result. None stands for one that varies."""

    @abstractmethod
    def _spans(self, height: int, width: int, draws: Any) -> tuple[Span, Span]:
        """The rows and columns that it shows."""

    def _draws(self, seeds: np.ndarray) -> Sequence[Any]:
        return [None] * len(seeds)

    def features(self, given: Mapping[str, Feature]) -> dict[str, Feature]:
        feature = Feature("bytes", (None,)) if given[self._name] == _EMPTY_LIST else given[self._name]
        shape: Any = (None,) * 3 if isinstance(feature.shape, str) else feature.shape
        if feature.dtype == "bytes":
            shape = (*shape, None, None, 3)
        elif len(shape) == 2:
            shape = (*shape, 1)
        if feature.dtype not in ("bytes", "uint8") or len(shape) not in (3, 4) or (shape[-1] or 1) > 4:
            wanted = "image files as bytes, or uint8 pixels of [height, width, channels], or a list of either"
            raise SchemaError(f"is {feature}, but {type(self).__name__} takes {wanted}", feature=self._name)
        size = self._size_for(*shape[-3:-1])
        encoding = "tensor" if None in size else None  # Without one, two axes that vary would mean a list of rows.
        return {self._name: Feature("uint8", (*shape[:-3], *size, 3), encoding=encoding, optional=feature.optional)}

    def given(self, features: Mapping[str, Feature]) -> Self:
        other = copy.copy(self)
        other._made = self.features(features)[self._name]
        return other

    def apply(self, columns: Mapping[str, Column], seeds: np.ndarray) -> dict[str, Column]:
        column, (*steps, height, width, _) = columns[self._name], self._made.shape
        clips = self._clips(column)
        counts, draws = list(map(len, clips)), self._draws(seeds)
        present = column.present if self._made.optional else None
        if None in (height, width):
            arrays = [self._stacked(clip, draws[row], row) for row, clip in enumerate(clips)]
            return {self._name: Column(objects(arrays if steps else [array[0] for array in arrays]), (), present)}
        out, bounds = empty((sum(counts), height, width, 3), np.dtype(np.uint8)), offsets_of(counts)
        frames = ((row, frame) for row, clip in enumerate(clips) for frame in clip)
        for own, (row, frame) in zip(out, frames):
            self._show(frame, draws[row], row, own)
        if not steps:
            return {self._name: Column(out, (), present)}
        if steps[0] is None or column.offsets or set(counts) - set(steps):  # `windows` may have cut the clips.
            return {self._name: Column(out, (bounds,), present)}
        return {self._name: Column(out.reshape(len(clips), *self._made.shape), (), present)}

    def _clips(self, column: Column) -> list[Any]:
        """The frames of each row. Those of a missing one are None."""
        steps, clips = self._made.shape[:-3], []
        for row, value in enumerate(column.rows()):
            if column.present is not None and not column.present[row]:
                clips.append([None] * ((steps[0] or 0) if steps else 1))
            elif value is None or (steps and (isinstance(value, _FILES) or not hasattr(value, "__len__"))):
                raise RowError(row, f"is {type(value).__name__}, unlike in the first record", self._name)
            else:
                clips.append(value if steps else [value])
        return clips

    def _stacked(self, clip: Any, draws: Any, row: int) -> np.ndarray:
        frames = [self._show(frame, draws, row, None) for frame in clip]
        if len({frame.shape for frame in frames}) > 1:
            raise RowError(row, "has frames of several shapes, which cannot be stacked; crop them instead", self._name)
        return frames[0][None] if len(frames) == 1 else np.stack(frames) if frames else np.empty((0, 0, 0, 3), np.uint8)

    def _show(self, frame: Any, draws: Any, row: int, out: np.ndarray | None) -> np.ndarray:
        """The result for one image, which is `out` if that is given."""
        if frame is None:
            out = np.empty((0, 0, 3), np.uint8) if out is None else out
            out[:] = 0
            return out
        if not isinstance(frame, _FILES):
            pixels = self._pixels(frame, row)
            out, shown = self._prepared(pixels.shape[0], pixels.shape[1], out)
            _fill(shown, pixels, *self._spans(pixels.shape[0], pixels.shape[1], draws))
            return out
        from ..columns.codecs import images  # Its libraries are an extra.

        try:
            picture = images.Picture(frame)
            out, shown = self._prepared(picture.height, picture.width, out)
            rows, columns = self._spans(picture.height, picture.width, draws)
            step = min(rows.step(shown.shape[0]), columns.step(shown.shape[1]))
            pixels, factor = picture.decode(rows.high, step / _LEAST_STEP)
        except Exception as error:
            raise images.fault(error, row, frame, self._name) from None
        _fill(shown, pixels, *((rows, columns) if factor == 1 else (rows.shrunk(factor), columns.shrunk(factor))))
        return out

    def _prepared(self, height: int, width: int, out: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The array for a result, and the part of it that shows the image."""
        out = np.empty((*self._size_for(height, width), 3), np.uint8) if out is None else out
        return out, out

    def _pixels(self, frame: Any, row: int) -> np.ndarray:
        if not isinstance(frame, np.ndarray):  # One of Pillow's images may have a palette, or be CMYK.
            frame = as_array(frame.convert("RGB") if hasattr(frame, "getbands") else frame)
        pixels = frame[..., None] if frame.ndim == 2 else frame
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size:
            cause = f"is {frame.dtype} {frame.shape}, but an image is uint8 [height, width, 1 to 4 channels]"
            raise RowError(row, cause, self._name)
        return pixels


def _fill(out: np.ndarray, pixels: np.ndarray, rows: Span, columns: Span) -> None:
    """Grey is repeated, and alpha is dropped."""
    if pixels.shape[2] >= 3 and out.flags.c_contiguous:
        resample(pixels, out, rows, columns)
    else:
        resample(pixels, own := np.empty((*out.shape[:2], 3 if pixels.shape[2] >= 3 else 1), np.uint8), rows, columns)
        out[:] = own


def _size(size: int | Sequence[int]) -> tuple[int, int]:
    sides = list(size) if isinstance(size, Sequence) else [size]
    if len(sides) not in (1, 2):
        raise ValueError(f"size must be a number or (height, width), not {size!r}")
    return whole_number(sides[0], "size", 1), whole_number(sides[-1], "size", 1)


def _bounds(bounds: Sequence[float], name: str) -> tuple[float, float]:
    if not (np.shape(bounds) == (2,) and 0 <= bounds[0] <= bounds[1] < math.inf and bounds[name == "scale"] > 0):
        raise ValueError(f"{name} must be a least and a most value above 0, not {bounds!r}")
    return float(bounds[0]), float(bounds[1])


def _with_shorter_side(height: int, width: int, side: int) -> tuple[int, int]:
    return (int(side * height / width), side) if width <= height else (side, int(side * width / height))


def _uniform(seeds: np.ndarray, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each seed, by SplitMix64. A `Generator` for each would cost a tenth of a crop."""
    words = seeds.astype(np.uint64)[:, None] + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        words = (words ^ words >> np.uint64(shift)) * np.uint64(factor)
    return (words >> np.uint64(11)) * 2.0**-53


class RandomResizedCrop(_Resampling):
    """A random part of each image, resized to uint8 `[height, width, 3]`. The frames of a clip share one.

    It follows from the seed, the pass and the position, so a resumed run gets the same on any number of workers.

    Args:
        name: a feature of image files or of uint8 pixels, or of a list of either.
        size: the side of the result, or its height and width.
        scale: the least and the most share of the image's area.
        ratio: the least and the most width of the part, over its height.
        flip: mirror half of the results from left to right.

    Example:
        >>> photos = ds.map(lambda record: {"image": np.zeros((30, 40, 3), np.uint8)})
        >>> next(iter(photos.map(rio.transforms.RandomResizedCrop("image", 16, flip=True)).batch(4)))["image"].shape
        torch.Size([4, 16, 16, 3])
    """

    is_random = True

    def __init__(
        self,
        name: str,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        flip: bool = False,
    ) -> None:
        super().__init__(name)
        self._size, self._flip = _size(size), bool(flip)
        self._scale, self._ratio = _bounds(scale, "scale"), _bounds(ratio, "ratio")

    def _size_for(self, height: Any, width: Any) -> tuple[int, int]:
        return self._size

    def _draws(self, seeds: np.ndarray) -> list[Any]:
        return _uniform(seeds, 3 + 2 * _TRIES).tolist()

    def _spans(self, height: int, width: int, draws: Any) -> tuple[Span, Span]:
        (least, most), (narrowest, widest) = self._scale, self._ratio
        for at in range(3, len(draws), 2):
            area = height * width * (least + (most - least) * draws[at])
            ratio = narrowest * (widest / narrowest) ** draws[at + 1]
            down, across = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < down <= height and 0 < across <= width:
                top, left = int(draws[0] * (height - down + 1)), int(draws[1] * (width - across + 1))
                break
        else:  # The largest part in the centre that has an allowed ratio.
            down = max(round(width / narrowest), 1) if width / height < narrowest else height
            across = max(round(height * widest), 1) if width / height > widest else width
            top, left = (height - down) // 2, (width - across) // 2
        columns = Span.of(left, left + across)
        return Span.of(top, top + down), columns.mirrored() if self._flip and draws[2] < 0.5 else columns


class CenterCrop(_Resampling):
    """The centre of each image as uint8 `[height, width, 3]`. An image that is too small gets a black border.

    Args:
        name, size: as for `RandomResizedCrop`.
        resize: first resize the image so that its shorter side has this length.

    Example:
        >>> photos = ds.map(lambda record: {"image": np.zeros((30, 40), np.uint8)})
        >>> photos.map(rio.transforms.CenterCrop("image", 14, resize=16)).features["image"]
        Feature('uint8', shape=(14, 14, 3))
    """

    def __init__(self, name: str, size: int | Sequence[int], resize: int | None = None) -> None:
        super().__init__(name)
        self._size, self._resize = _size(size), None if resize is None else whole_number(resize, "resize", 1)

    def _size_for(self, height: Any, width: Any) -> tuple[int, int]:
        return self._size

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        return _with_shorter_side(height, width, self._resize) if self._resize else (height, width)

    def _prepared(self, height: int, width: int, out: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        out, _ = super()._prepared(height, width, out)
        down, across = map(min, self._resized(height, width), self._size)
        if (down, across) != self._size:
            out[:] = 0
        top, left = (self._size[0] - down) // 2, (self._size[1] - across) // 2
        return out, out[top : top + down, left : left + across]

    def _spans(self, height: int, width: int, draws: Any) -> tuple[Span, Span]:
        spans = []
        for stored, resized, wanted in zip((height, width), self._resized(height, width), self._size):
            shown = min(wanted, resized)
            start = round((resized - shown) / 2)
            spans.append(Span(start * stored / resized, (start + shown) * stored / resized, 0, stored).needed(shown))
        return spans[0], spans[1]


class Resize(_Resampling):
    """Each image as uint8 `[height, width, 3]`, with its proportions and a shorter side of this length.

    Example:
        >>> photos = ds.map(lambda record: {"image": np.zeros((30, 40, 3), np.uint8)})
        >>> photos.map(rio.transforms.Resize("image", 15)).head(1)[0]["image"].shape
        (15, 20, 3)
    """

    def __init__(self, name: str, shorter_side: int) -> None:
        super().__init__(name)
        self._side = whole_number(shorter_side, "shorter_side", 1)

    def _size_for(self, height: Any, width: Any) -> tuple[Any, Any]:
        return _with_shorter_side(height, width, self._side) if height and width else (None, None)

    def _spans(self, height: int, width: int, draws: Any) -> tuple[Span, Span]:
        return Span.of(0, height), Span.of(0, width)


class Decode(Transform):
    """Decodes bytes, or lists of them, as a dataset would that was opened with these features.

    So a map before it can choose a few frames of a video, and only those are decoded.

    Example:
        >>> stored = ds.map(lambda record: {"pose": np.ones(4, np.float32).tobytes()})
        >>> stored.map(rio.transforms.Decode({"pose": rio.Feature("float32", (2, 2), encoding="raw")})).head(1)[0]
        {'pose': array([[1., 1.], [1., 1.]], dtype=float32)}
    """

    def __init__(self, features: Mapping[str, Feature]) -> None:
        if not (isinstance(features, Mapping) and features and all(isinstance(f, Feature) for f in features.values())):
            raise TypeError(f"Decode takes a dict from names to Feature(...), not {features!r}")
        for name, feature in features.items():
            if not (feature.encoding or feature.is_text):
                raise ValueError(f"Decode needs an encoding, such as 'image' or 'raw', but {name!r} is {feature}")
        self._wanted = dict(features)
        self.inputs = list(
            dict.fromkeys([*features, *(f.shape for f in features.values() if isinstance(f.shape, str))])
        )
        self.images = [name for name, feature in features.items() if feature.encoding == "image"]
        self.is_stepwise = all(f.encoding == "image" and f.shape[:-3] == (None,) for f in features.values())

    def features(self, given: Mapping[str, Feature]) -> dict[str, Feature]:
        """Those that it was given."""
        for name in self._wanted:
            if given[name].dtype != "bytes" and given[name] != _EMPTY_LIST:
                raise SchemaError(f"is {given[name]}, but Decode takes bytes", feature=name)
        return dict(self._wanted)

    def apply(self, columns: Mapping[str, Column], seeds: np.ndarray) -> dict[str, Column]:
        """A missing value gets its feature's default."""
        return {
            name: conform(_as_parsed(columns[name], name), feature, name, columns.get(feature.shape))
            for name, feature in self._wanted.items()
        }


def _as_parsed(column: Column, name: str) -> Column:
    """The column as a format's parser would give it: each row has a list of bytes, which is empty if it is missing."""
    rows = []
    for row, value in enumerate(column.rows()):
        is_missing = value is None or (column.present is not None and not column.present[row])
        rows.append([] if is_missing else list(value) if isinstance(value, list | tuple | np.ndarray) else [value])
        if wrong := [item for item in rows[-1] if not isinstance(item, _FILES)]:
            raise RowError(row, f"holds a {type(wrong[0]).__name__}, but Decode takes bytes or a list of them", name)
    return Column(Blobs.of(list(itertools.chain.from_iterable(rows))), (offsets_of(list(map(len, rows))),))
