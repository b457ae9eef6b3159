"""Run beside TensorFlow: build datasets with the real TFDS into a folder, and save what TFDS reads back from them."""

import io
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image
from tensorflow_datasets.core.utils import gcs_utils

gcs_utils._is_gcs_disabled = True
tfds.disable_progress_bar()
F, rng = tfds.features, np.random.default_rng(0)
SPLITS = ["train[:10%]", "train[33%:66.5%]", "train[-25%:]", "train[3:-4]", "train[1shard]", "train[1shard:]"]
SPLITS += ["train[:-1shard]", "test+train[:2]", "train[:5]+train[20:]", "all"]


def numbers(dtype, *shape):
    return rng.integers(0, 2 if dtype is np.bool_ else 120, shape).astype(dtype)


def pixels(*shape, dtype=np.uint8):
    return rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def png(*shape):
    Image.fromarray(pixels(*shape)).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def tensor(dtype, *shape, **more):
    return F.Tensor(shape=shape, dtype=dtype, **more)


def tensors():
    """Each feature with a function that makes its value in record i."""
    found = {}
    kinds = [np.bool_, np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.float16, np.float32]
    for dtype in [*kinds, np.float64]:
        for encoding in ("none", "bytes", "zlib")[: 1 if dtype is np.uint32 else 3]:
            feature = tensor(dtype, 2, 3, encoding=encoding)
            found[f"{dtype.__name__}_{encoding}"] = feature, lambda i, dtype=dtype: numbers(dtype, 2, 3)
    return found | {
        "uint64": (tensor(np.uint64, 2), lambda i: np.array([2**64 - 1 - i, i], np.uint64)),
        "scalar": (F.Scalar(np.int32), lambda i: -i),
        "strings": (tensor(np.str_, None), lambda i: ["é" * k for k in range(i)]),
        "rows": (tensor(np.float32, None, 2), lambda i: numbers(np.float32, i, 2)),
        "columns": (tensor(np.int32, 2, None), lambda i: numbers(np.int32, 2, i + 1)),
        "rows_zlib": (tensor(np.int16, None, 2, encoding="zlib"), lambda i: numbers(np.int16, i, 2)),
        "dynamic": (tensor(np.uint8, None, None, 2, encoding="bytes"), lambda i: pixels(i + 1, 3, 2)),
        "dynamic_zlib": (tensor(np.float64, None, 2, None, encoding="zlib"), lambda i: rng.random((2, 2, i + 1))),
    }


def media():
    box = F.BBox(0.1, 0.2, 0.5, 0.75)
    thing = {"box": F.BBoxFeature(), "kind/name": F.ClassLabel(names=["cup", "fork"])}
    return {
        "text": (F.Text(), lambda i: "naïve\n" * i),
        "label": (F.ClassLabel(names=["cat", "a dog", "émeu"]), lambda i: i % 4 - 1),
        "numbered": (F.ClassLabel(num_classes=5), lambda i: i),
        "image": (F.Image(), lambda i: pixels(4 + i, 9 - i, 3)),
        "image/filename": (F.Text(), lambda i: f"{i}.png"),
        "gray": (F.Image(shape=(5, 4, 1)), lambda i: pixels(5, 4, 1)),
        "gray_as_rgb": (F.Image(shape=(5, 4, 3)), lambda i: png(5, 4)),
        "rgba": (F.Image(shape=(5, 4, 4)), lambda i: pixels(5, 4, 4)),
        "any_channels": (F.Image(shape=(None, None, None)), lambda i: pixels(3, 2, i % 4 + 1)),
        "jpeg": (F.Image(shape=(16, 8, 3), encoding_format="jpeg"), lambda i: numbers(np.uint8, 16, 8, 3) // 4 + 99),
        **{
            f"deep{n}": (F.Image(shape=(3, 4, n), dtype=np.uint16), lambda i, n=n: pixels(3, 4, n, dtype=np.uint16))
            for n in (1, 3, 4)
        },
        "depth": (F.Image(shape=(None, 4, 1), dtype=np.float32), lambda i: rng.random((i + 1, 4, 1), np.float32)),
        "mask": (F.LabeledImage(labels=["sky", "road"], shape=(3, 3, 1)), lambda i: pixels(3, 3, 1) % 2),
        "video": (F.Video((None, 4, 6, 3)), lambda i: list(pixels(i + 1, 4, 6, 3))),
        "any_video": (F.Video((None, None, None, 3)), lambda i: list(pixels(2, i + 1, 6, 3))),
        "audio": (F.Audio(sample_rate=8000), lambda i: numbers(np.int64, 10 * i + 1)),
        "stereo": (F.Audio(shape=(None, 2), dtype=np.int16), lambda i: numbers(np.int16, i + 1, 2)),
        "box": (F.BBoxFeature(), lambda i: box),
        "objects": (F.Sequence(thing), lambda i: [{"box": box, "kind/name": k % 2} for k in range(i)]),
        "pair": (F.Translation(["en", "de"]), lambda i: {"en": f"cat {i}", "de": "Katze"}),
        "many": (F.TranslationVariableLanguages(["en", "fr"]), lambda i: {"en": "cat", "fr": ["chat", "chatte"]}),
    }


def sequences():
    def lists(i, make):
        return [[make() for _ in range((i + k) % 3)] for k in range(i)]

    def nested(feature):
        return F.Sequence(F.Sequence(feature))

    return {
        "fixed": (F.Sequence(tensor(np.int32, 2), length=3), lambda i: numbers(np.int32, 3, 2)),
        "words": (F.Sequence(F.Text()), lambda i: ["ü" * k for k in range(i)]),
        "encoded": (F.Sequence(tensor(np.float64, 2, encoding="zlib")), lambda i: rng.random((i, 2))),
        "dynamic": (F.Sequence(tensor(np.uint8, None, None, encoding="bytes")), lambda i: list(pixels(2, i + 1, 3))),
        "lists": (nested(np.int64), lambda i: lists(i, lambda: int(rng.integers(99)))),
        "vectors": (nested(tensor(np.float32, 2)), lambda i: lists(i, lambda: numbers(np.float32, 2))),
        "sentences": (nested({"word": F.Text()}), lambda i: lists(i, lambda: {"word": "ö"})),
        "deep": (F.Sequence(nested(np.int64)), lambda i: [lists(k + 1, lambda: i) for k in range(i)]),
    }


def episodes():
    step = {
        "action": (tensor(np.float32, 3), lambda t: numbers(np.float32, 3)),
        "is_first": (np.bool_, lambda t: t == 0),
        "count": (tensor(np.int64, 2), lambda t: [-t, 1000**t % 2**62]),
        "instruction": (F.Text(), lambda t: "lift " * t),
        "state": (tensor(np.float64, 2, encoding="zlib"), lambda t: rng.random(2)),
        "camera": (F.Image(shape=(4, 5, 3)), lambda t: pixels(4, 5, 3)),
        "depth": (F.Image(shape=(2, 2, 1), dtype=np.float32), lambda t: rng.random((2, 2, 1), np.float32)),
        "points": (tensor(np.float32, None, 3, encoding="bytes"), lambda t: numbers(np.float32, t % 3, 3)),
        "grid": (tensor(np.int16, None, None, encoding="zlib"), lambda t: numbers(np.int16, t + 1, 2 + t % 2)),
        "contacts": (F.Sequence(np.int32), lambda t: list(range(t % 3 + 1))),
        "views": (F.Sequence(F.Image(shape=(2, 2, 3))), lambda t: list(pixels(t % 2 + 1, 2, 2, 3))),
    }
    steps = F.Dataset({name: feature for name, (feature, _) in step.items()})
    return {
        "steps": (steps, lambda i: [{name: make(t) for name, (_, make) in step.items()} for t in range(2 * i + 1)]),
        "meta": ({"id": np.int32}, lambda i: {"id": i}),
    }


def unusual():
    """What TFDS does not read back as it was written."""
    return {
        "number": (np.int64, lambda i: i),
        "maybe": (tensor(np.int32, 2, optional=True), lambda i: [i, i] if i % 2 else None),
        "pairs": (F.Sequence(F.Sequence(np.int32, length=2)), lambda i: [[i, k] for k in range(i + 1)]),
        "unsized": (F.Sequence(tensor(np.int32, None)), lambda i: [[i, i]]),
    }


def build(folder, name, made, sizes, shards=2, **options):
    class Made(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=F.FeaturesDict({k: f for k, (f, _) in made.items()}))

        def _split_generators(self, manager):
            return {split: self._generate_examples(size) for split, size in sizes.items()}

        def _generate_examples(self, size):
            return ((i, {key: make(i) for key, (_, make) in made.items()}) for i in range(size))

    Made.name, Made.code_path = name, Path(folder)
    builder = Made(data_dir=folder, **options)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    )
    return builder


def plain(value, name=""):
    """A record's leaves by their joined names, as arrays, bytes and lists."""
    if isinstance(value, tf.data.Dataset):
        steps = [plain(step, name) for step in value]
        return {key: [step[key] for step in steps] for key in steps[0]}
    if isinstance(value, dict):
        return {k: v for key, part in value.items() for k, v in plain(part, f"{name}/{key}".lstrip("/")).items()}
    return {name: value.to_list() if isinstance(value, tf.RaggedTensor) else value.numpy()}


def read(builder, split):
    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return [plain(record) for record in builder.as_dataset(split=split, read_config=config)]


def build_twice(folder, name, made, sizes, shards=2):
    """As TFRecord, and the same records as ArrayRecord in a folder of its own. TFDS reads only the first as a whole."""
    start = rng.bit_generator.state
    build(f"{folder}/array_record", name, made, sizes, shards, file_format="array_record")
    rng.bit_generator.state = start
    return build(folder, name, made, sizes, shards)


def main(folder):
    found = {}
    for make in (tensors, media, sequences, episodes):
        builder = (build_twice if make in (sequences, episodes) else build)(folder, make.__name__, make(), {"train": 5})
        found[make.__name__] = read(builder, "train")
        Path(builder.data_dir, "mixed.json").write_text(json.dumps(builder.info.features.to_json()))
    build(folder, "unusual", unusual(), {"train": 4})
    numbered = {"n": (np.int64, lambda i: rng.integers(2**40))}
    builder = build_twice(folder, "counted", numbered, {"train": 25, "test": 6}, 3)
    found["splits"] = {split: [int(record["n"]) for record in read(builder, split)] for split in SPLITS}
    Path(folder, "read.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
