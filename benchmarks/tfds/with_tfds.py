"""TFDS on tf.data. Windows are gathered an episode at a time, which is far faster than RLDS's nested datasets."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

from ..job import Job
from .workloads import IMAGE, PHOTO_BATCH, RESIZED, ROBOTS, tally_photos, tally_windows

gcs_utils._is_gcs_disabled = True
_PARALLEL = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
_BUFFER = 2000


def _records(folder: str, undecoded: str) -> Any:
    builder, config = tfds.builder_from_directory(folder), tfds.ReadConfig(try_autocache=False, skip_prefetch=True)
    return builder.as_dataset("train", decoders={undecoded: tfds.decode.SkipDecoding()}, read_config=config)


def windows(name: str, folder: str, decode_first: bool = False, shuffled: bool = True) -> Job:
    """With `decode_first`, each frame is decoded once and the shuffle buffer holds pixels."""
    robot = ROBOTS[name]

    def decode(files: Any) -> Any:
        return tf.io.decode_jpeg(files, 3)

    def cut(episode: Any) -> Any:
        steps = {f"steps/observation/{key}": value for key, value in episode["steps"].pop("observation").items()}
        steps |= {f"steps/{key}": value for key, value in episode["steps"].items()}
        if robot.side and decode_first:
            steps[IMAGE] = tf.map_fn(decode, steps[IMAGE], fn_output_signature=tf.uint8)
        picks = tf.range(tf.shape(steps["steps/action"])[0] - robot.window + 1)[:, None] + tf.range(robot.window)
        return {key: tf.gather(value, picks) for key, value in steps.items()}

    def decode_window(window: Any) -> Any:
        return {**window, IMAGE: tf.stack([decode(window[IMAGE][t]) for t in range(robot.window)])}

    ds = _records(folder, "steps").map(cut, **_PARALLEL)
    if shuffled:
        ds = ds.unbatch().shuffle(_BUFFER)
        ds = (ds.map(decode_window, **_PARALLEL) if robot.side and not decode_first else ds).batch(robot.batch)
    else:
        ds = ds.rebatch(robot.batch)
    return Job(ds.prefetch(tf.data.AUTOTUNE).as_numpy_iterator, tally_windows(name))


def photos(folder: str, antialias: bool) -> Job:
    def decode(record: Any) -> Any:
        image = tf.image.resize(tf.io.decode_jpeg(record["image"], 3), (RESIZED, RESIZED), antialias=antialias)
        return {**record, "image": tf.cast(image, tf.uint8)}

    ds = _records(folder, "image").map(decode, **_PARALLEL).batch(PHOTO_BATCH)
    return Job(ds.prefetch(tf.data.AUTOTUNE).as_numpy_iterator, tally_photos)
