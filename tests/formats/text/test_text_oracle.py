"""The same files, read by TensorFlow and by us."""

import ast
import csv
import gzip
import zlib

import numpy as np
import pytest
from support import plain

import torchrec_io as rio
from torchrec_io import Feature

TENSORFLOW = """
import os, sys, tensorflow as tf
os.chdir(sys.argv[1])
found = {name: list(tf.data.TextLineDataset("lines" + name, name).as_numpy_iterator()) for name in ("", "GZIP", "ZLIB")}
defaults = [tf.int64, tf.float32, tf.constant([-1.0], tf.float64), "none"]
rows = tf.data.experimental.CsvDataset("table", defaults, header=True, na_value="?")
found["table"] = [column.numpy().tolist() for column in next(iter(rows.batch(1000)))]
table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer("tokens", tf.string, -2, tf.int64, -1), -1)
found["ids"] = table.lookup(tf.strings.split("né , the what")).numpy().tolist()
spec = {"values": tf.io.FixedLenSequenceFeature([40], tf.float32)}
payloads = next(iter(tf.data.TFRecordDataset("ours.gz", "GZIP").batch(10)))
_, lists, lengths = tf.io.parse_sequence_example(payloads, sequence_features=spec)
found["records"] = {"tensor": lists["values"].numpy().tolist(), "length": lengths["values"].numpy().tolist()}
with tf.io.TFRecordWriter("new") as new, tf.io.TFRecordWriter("old") as old:
    for matrix, length in zip(*found["records"].values()):
        two, one = tf.train.SequenceExample(), tf.train.Example()
        one.features.feature["shape"].int64_list.value.extend([length, 40])
        one.features.feature["values"].float_list.value.extend(sum(matrix[:length], []))
        for step in matrix[:length]:
            two.feature_lists.feature_list["values"].feature.add().float_list.value.extend(step)
        new.write(two.SerializeToString())
        old.write(one.SerializeToString())
print(ascii(found))
"""


@pytest.fixture(scope="module")
def both(tmp_path_factory, oracle):
    folder, rng = tmp_path_factory.mktemp("oracle"), np.random.default_rng(0)
    for name, pack in {"": bytes, "GZIP": gzip.compress, "ZLIB": zlib.compress}.items():
        (folder / f"lines{name}").write_bytes(pack("80 first\r\n\n  né\t\x0c\u2028 \nlast".encode()))
    with open(folder / "table", "w", newline="", encoding="utf-8") as out:
        rows = csv.writer(out)
        rows.writerow("nxys")
        for x in (rng.normal(size=500) * 10.0 ** rng.integers(-9, 9, 500)).tolist():
            text = rng.choice(["", "?", " a ", 'né,"\n'])
            rows.writerow([rng.integers(-(1 << 62), 1 << 62), f"{x:.7g}", rng.choice([repr(x), "", "?"]), text])
    (folder / "tokens").write_bytes("the\r\n,\r\nné".encode())
    rio.create_sequence_records([rng.random((steps, 40)) for steps in (3, 6, 0, 1)], folder / "ours", "GZIP")
    return folder, ast.literal_eval(oracle("tensorflow", TENSORFLOW, folder))


@pytest.mark.parametrize("name", ["", "GZIP", "ZLIB"])
def test_lines(both, name):
    folder, theirs = both
    assert [record["text"].encode() for record in rio.TextLineDataset(folder / f"lines{name}")] == theirs[name]


def test_csv(both):
    folder, theirs = both
    features = Feature("int64"), Feature("float32"), Feature("float64", default=-1), Feature(bytes, default="none")
    batch = next(iter(rio.CsvDataset(folder / "table", dict(zip("nxys", features)), na_value="?").batch(1000)))
    assert list(plain(batch).values()) == theirs["table"]


def test_vocabulary(both):
    folder, theirs = both
    assert rio.Vocabulary.from_file(folder / "tokens", default=-1).encode("né , the what").tolist() == theirs["ids"]


@pytest.mark.parametrize("name", ["ours.gz", "new", "old"])
def test_sequence_records(both, name):
    folder, theirs = both
    assert theirs["records"]["length"] == [3, 6, 0, 1]
    assert plain(next(iter(rio.SequenceRecordDataset(folder / name).batch(10)))) == theirs["records"]
