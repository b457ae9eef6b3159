"""tf.data as TensorFlow's ResNet reads ImageNet, but unshuffled. It does not antialias."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..job import Job
from .workloads import BATCH, RATIO, SCALE, SIZE, files_in, tally

_FEATURES = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}


def _crop(serialized: Any) -> Any:
    record = tf.io.parse_single_example(serialized, _FEATURES)
    corner, size, _ = tf.image.sample_distorted_bounding_box(
        tf.io.extract_jpeg_shape(record["image"]),
        tf.zeros([0, 0, 4]),
        min_object_covered=0,
        aspect_ratio_range=RATIO,
        area_range=SCALE,
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    image = tf.io.decode_and_crop_jpeg(record["image"], tf.concat([corner[:2], size[:2]], 0), channels=3)
    image = tf.cast(tf.image.resize(image, (SIZE, SIZE)), tf.uint8)
    return {"image": tf.image.random_flip_left_right(image), "label": record["label"]}


def read(folder: str) -> Job:
    crops = tf.data.TFRecordDataset(files_in(folder)).map(_crop, tf.data.AUTOTUNE, deterministic=False)
    return Job(crops.batch(BATCH).prefetch(tf.data.AUTOTUNE).as_numpy_iterator, tally)
