"""The classes in tf.data's batches, with `interleave(16)` over each rank's files and a buffer of so many records."""

import json
import sys

import numpy as np
import tensorflow as tf

folder, buffer, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
found = []
for world in (1, 8, 64):
    files = tf.data.Dataset.list_files(f"{folder}/c-*", seed=0).shard(world, 0)
    batches = files.interleave(tf.data.TFRecordDataset, 16).shuffle(buffer, seed=0).batch(256).take(steps)
    labels = batches.map(lambda x: tf.io.parse_example(x, {"label": tf.io.FixedLenFeature([], tf.int64)})["label"])
    found.append(float(np.mean([len(np.unique(batch)) for batch in labels])))
print(json.dumps(found))
