"""tf.data, unshuffled: a shuffle buffer would only slow it."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from ..job import Job
from .workloads import WORKLOADS, files_in, tally, token_columns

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


def write(path: str, records: int) -> Job:
    columns = token_columns(np.random.default_rng(0), records)
    rows = [(ids.tolist(), label) for ids, label in zip(columns["ids"], columns["label"].tolist())]

    def run() -> list[int]:
        with tf.io.TFRecordWriter(path) as writer:
            for ids, label in rows:
                example = tf.train.Example()
                features = example.features.feature
                features["ids"].int64_list.value.extend(ids)
                features["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString())
        return [records]

    def total() -> int:
        return sum(
            int(b["ids"].numpy().sum()) for b in tf.data.TFRecordDataset(path).batch(1024).map(_parser("tokens"))
        )

    return Job(run, lambda count: (count, total()))
