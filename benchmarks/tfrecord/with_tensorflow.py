"""tf.data, unshuffled: a shuffle buffer would only slow it."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from ..job import Job
from .workloads import WORKLOADS, files_in, tally, to_write

_DTYPES = {"int64": tf.int64, "float32": tf.float32, "bytes": tf.string}


def _parser(name: str) -> Any:
    workload = WORKLOADS[name]
    features = {}
    for key, (kind, shape) in workload.spec.items():
        if kind == "raw":
            features[key] = tf.io.FixedLenFeature([], tf.string)
        elif None in shape:
            features[key] = tf.io.FixedLenSequenceFeature(shape[1:], _DTYPES[kind], allow_missing=True)
        else:
            features[key] = tf.io.FixedLenFeature(shape, _DTYPES[kind])

    def parse(serialized: Any) -> Any:
        if workload.is_sequence:
            return tf.io.parse_sequence_example(serialized, sequence_features=features)[1]
        parsed = tf.io.parse_example(serialized, features)
        return {k: tf.io.decode_raw(v, tf.float32) if workload.spec[k][0] == "raw" else v for k, v in parsed.items()}

    return parse


def read(name: str, folder: str, readers: int | None = None, buffer_size: int | None = None) -> Job:
    workload = WORKLOADS[name]
    records = tf.data.TFRecordDataset(files_in(folder), (workload.compression or "").upper(), buffer_size, readers)
    batches = records.batch(workload.batch).map(_parser(name), tf.data.AUTOTUNE, deterministic=False)
    return Job(batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator, tally(name))


def bucketed(folder: str, parse_in_batches: bool) -> Job:
    records = tf.data.TFRecordDataset(files_in(folder))
    if parse_in_batches:
        features = {"ids": tf.io.RaggedFeature(tf.int64), "label": tf.io.FixedLenFeature([], tf.int64)}
        records = records.batch(256).map(lambda batch: tf.io.parse_example(batch, features), tf.data.AUTOTUNE)
        records = records.unbatch().map(lambda record: record)  # The identity turns ragged rows into plain tensors.
    else:
        records = records.map(_parser("tokens"))
    edges = [16, 32, 48, 64, 96, 128, 192, 256, 384]
    sizes = [32768 // edge for edge in [*edges, 512]]
    batches = records.bucket_by_sequence_length(lambda record: tf.shape(record["ids"])[0], edges, sizes)
    return Job(batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator, tally("tokens"))


def write(name: str, path: str, records: int) -> Job:
    """Arrays are turned into lists beforehand, and messages are filled in place, which is protobuf's fastest way."""
    workload = WORKLOADS[name]
    fields = {"int64": "int64_list", "float32": "float_list", "bytes": "bytes_list", "raw": "bytes_list"}

    def listed(value: Any) -> Any:
        return [value] if isinstance(value, bytes) else value if name == "strings" else np.atleast_1d(value).tolist()

    rows = [[(k, fields[workload.spec[k][0]], listed(v)) for k, v in row.items()] for row in to_write(name, records)[1]]

    def example(row: Any) -> Any:
        message = tf.train.Example()
        features = message.features.feature
        for key, field, values in row:
            getattr(features[key], field).value.extend(values)
        return message

    def sequence_example(row: Any) -> Any:
        message = tf.train.SequenceExample()
        for key, field, steps in row:
            features = message.feature_lists.feature_list[key].feature
            for values in steps:
                getattr(features.add(), field).value.extend(values)
        return message

    def run() -> list[int]:
        make = sequence_example if workload.is_sequence else example
        with tf.io.TFRecordWriter(path) as writer:
            for row in rows:
                writer.write(make(row).SerializeToString())
        return [records]

    written = tf.data.TFRecordDataset(path).batch(64).map(_parser(name))
    return Job(run, lambda count: (count, sum(tally(name)(batch)[1] for batch in written.as_numpy_iterator())))
