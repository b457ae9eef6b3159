"""TFDS directories and images made by hand, for what the real TFDS cannot build or takes too long over."""

import io
import json
from pathlib import Path

import numpy as np
from PIL import Image
from support import example, floats, ints, strings, write_payloads

CLASSES = "tensorflow_datasets.core.features"


def node(class_name, **settings):
    return {"pythonClassName": f"{CLASSES}.{class_name}", **settings}


def shape(*axes):
    return {"dimensions": [str(-1 if n is None else n) for n in axes]}


def tensor(dtype, *axes, encoding="none"):
    return node("Tensor", tensor={"shape": shape(*axes), "dtype": dtype, "encoding": encoding})


def image(*axes):
    return node("Image", image={"shape": shape(*axes), "dtype": "uint8"})


def sequence(feature):
    return node("Sequence", sequence={"feature": feature, "length": "-1"})


def named(features):
    return node("FeaturesDict", featuresDict={"features": features})


def write_array_records(path, payloads, options="group_size:1"):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), options)
    for payload in payloads:
        writer.write(payload)
    writer.close()
    return path


def write_directory(folder, features, shards, **info):
    """`shards` has each shard's payloads, for the split `train`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    is_array = info.get("fileFormat") == "array_record"
    write, suffix = (write_array_records, "array_record") if is_array else (write_payloads, "tfrecord")
    for number, payloads in enumerate(shards):
        write(folder / f"made-train.{suffix}-{number:05}-of-{len(shards):05}", payloads)
    split = {"name": "train", "shardLengths": [str(len(payloads)) for payloads in shards]}
    (folder / "dataset_info.json").write_text(json.dumps({"name": "made", "splits": [split], **info}))
    (folder / "features.json").write_text(json.dumps(features))
    return folder


def write_counted(folder, shards, each):
    payloads = [[example(id=ints(shard * each + i)) for i in range(each)] for shard in range(shards)]
    return write_directory(folder, named({"id": tensor("int64")}), payloads)


def encoded(pixels, kind="PNG", **options):
    picture = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    picture.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def frame(episode, step):
    return np.full((3, 4, 3), (episode % 256, step, 7), np.uint8)


def episode(number, steps, **replaced):
    features = {
        "id": ints(number),
        "steps/t": ints(*(1000 * number + t for t in range(steps))),
        "steps/action": floats(*(value for t in range(steps) for value in (number, t))),
        "steps/word": strings(*(b"w" * t for t in range(steps))),
        "steps/image": strings(*(encoded(frame(number, t)) for t in range(steps))),
    }
    return example(**{**features, **replaced})


STEP = {"t": tensor("int64"), "action": tensor("float32", 2), "word": node("Text", text={}), "image": image(3, 4, 3)}
EPISODE = named({"id": tensor("int32"), "steps": sequence(named(STEP))})


def write_episodes(folder, lengths, first=0, shards=2):
    payloads = [episode(first + i, steps) for i, steps in enumerate(lengths)]
    each = -(-len(payloads) // shards)
    return write_directory(folder, EPISODE, [payloads[k * each : (k + 1) * each] for k in range(shards)])
