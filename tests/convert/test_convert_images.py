import gzip
import os
import pickle
import random
import struct
import tarfile

import numpy as np
import pytest

from torchrec_io import CorruptRecordError, MindRecordDataset, SchemaError, TFRecordDataset, convert
from torchrec_io.convert.pickled import read_pickled_dict

RNG = np.random.default_rng(0)
DIGITS, PIXELS = RNG.integers(0, 256, (7, 28, 28), "uint8"), RNG.integers(0, 256, (10, 3072), "uint8")
IMAGES = np.stack([PIXELS[:, 1024 * c : 1024 * (c + 1)].reshape(10, 32, 32) for c in range(3)], axis=-1)
formats = pytest.mark.parametrize("format", ["tfrecord", "mindrecord"])


def columns(made, format="tfrecord"):
    records = list((TFRecordDataset if format == "tfrecord" else MindRecordDataset)(made.paths))
    return {name: [record[name] for record in records] for name in records[0]}


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


@pytest.fixture
def digits(tmp_path):
    (folder := tmp_path / "raw").mkdir()
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(DIGITS)))
    (folder / "train-labels-idx1-ubyte").write_bytes(idx(np.arange(7, dtype="uint8")))
    (folder / "t10k-images.idx3-ubyte").write_bytes(idx(DIGITS[:2]))
    (folder / "t10k-labels.idx1-ubyte").write_bytes(idx(np.array([9, 8], "uint8")))
    return folder


@formats
def test_mnist(format, digits, tmp_path):
    found = columns(convert.mnist(tmp_path, tmp_path / "train", format, 3), format)
    np.testing.assert_array_equal(found["image"], DIGITS, strict=True)
    assert found["label"] == list(range(7))
    assert columns(convert.mnist(digits, tmp_path / "test", format, split="test"), format)["label"] == [9, 8]
    assert convert.mnist(digits / "t10k-images.idx3-ubyte", tmp_path / "test", format, overwrite=True).num_records == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (idx(DIGITS)[:-1], "cut short"),
        (idx(DIGITS)[:6], "damaged"),
        (idx(DIGITS) + b"\0", "too long"),
        (gzip.compress(idx(DIGITS))[:-9], "cut short"),
        (b"\0\0\x08\x03" + b"\xff" * 12, "over the limit"),
        (b"<html>", "not an IDX file"),
        (idx(DIGITS[:3]), "does not go with"),
    ],
    ids=range(7),
)
def test_bad_idx_files(content, cause, digits, tmp_path):
    (digits / "train-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises((CorruptRecordError, SchemaError), match=f"train-images.*{cause}"):
        convert.mnist(digits, tmp_path / "out")


def as_python_2(pixels, labels):
    """The operations with which Python 2 wrote the published batches."""
    data = b"T" + struct.pack("<I", pixels.size) + pixels.tobytes()
    array = b"cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\nq\x04K\x00\x85U\x01b\x87Rq\x05(K\x01K"
    array += bytes([len(pixels)]) + b"M\x00\x0c\x86cnumpy\ndtype\nq\x06U\x02u1K\x00K\x01\x87Rq\x07(K\x03U\x01|NNN"
    array += b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89" + data + b"tb"
    listed = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    names = b"](" + b"".join(b"U\x05%d.png" % label for label in labels) + b"e"
    return b"\x80\x02}q\x01(U\x04dataq\x02" + array + b"U\x06labels" + listed + b"U\x09filenames" + names + b"u."


@formats
@pytest.mark.parametrize("version", ["python", "binary"])
def test_cifar10(format, version, tmp_path):
    (folder := tmp_path / "download" / "cifar-10-batches").mkdir(parents=True)
    for n in range(5):
        pixels, labels = PIXELS[2 * n : 2 * n + 2], [2 * n, 2 * n + 1]
        if version == "python":
            (folder / f"data_batch_{n + 1}").write_bytes(as_python_2(pixels, labels))
        else:
            (folder / f"data_batch_{n + 1}.bin").write_bytes(np.insert(pixels, 0, labels, axis=1).tobytes())
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        for path in sorted(folder.iterdir(), reverse=True):
            archive.add(path, f"cifar/{path.name}")
    for given in (folder, folder.parent, tmp_path / "cifar.tar.gz"):
        found = columns(convert.cifar10(given, tmp_path / "out", format, 2, overwrite=True), format)
        np.testing.assert_array_equal(found["image"], IMAGES, strict=True)
        assert found["label"] == list(range(10))
        assert version == "binary" or found["file_name"][3] in ("3.png", b"3.png")
    with pytest.raises(FileNotFoundError, match="test_batch"):
        convert.cifar10(folder, tmp_path / "test", split="test")
    os.truncate(tmp_path / "cifar.tar.gz", os.path.getsize(tmp_path / "cifar.tar.gz") - 4)
    with pytest.raises(CorruptRecordError, match="cut short"):
        convert.cifar10(tmp_path / "cifar.tar.gz", tmp_path / "cut")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5, None])
def test_cifar100(protocol, tmp_path):
    fine, coarse = np.arange(90, 100), np.arange(10, 20)
    if protocol:
        batch = {b"data": np.asfortranarray(PIXELS), "fine_labels": list(fine), b"coarse_labels": coarse}
        (tmp_path / "test").write_bytes(pickle.dumps(batch, protocol))
    else:
        (tmp_path / "test.bin").write_bytes(np.column_stack([coarse, fine, PIXELS]).astype("uint8").tobytes())
    found = columns(convert.cifar100(tmp_path, tmp_path / "out", split="test"))
    np.testing.assert_array_equal(found["image"], IMAGES, strict=True)
    assert (found["label"], found["coarse_label"]) == (list(fine), list(coarse))
    with pytest.raises(CorruptRecordError, match="not a sound CIFAR-10 batch"):
        convert.cifar10(next(tmp_path.glob("test*")), tmp_path / "wrong")


def test_code_in_a_pickle_is_not_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for batch, cause in [({"data": Marker()}, "never run"), ({"data": np.array([None])}, "only integers")]:
        (tmp_path / "batch").write_bytes(pickle.dumps(batch))
        with pytest.raises(CorruptRecordError, match=cause):
            convert.cifar10(tmp_path / "batch", tmp_path / "out")
    assert os.listdir(tmp_path) == ["batch"]


@pytest.mark.filterwarnings("ignore:invalid escape")
def test_damaged_pickles_raise_only_value_errors():
    rng, refused = random.Random(0), 0
    sound = [as_python_2(PIXELS[:0], [1, 2]), *(pickle.dumps({"a": PIXELS[:2, :2], "b": [1]}, p) for p in (2, 4, 5))]
    for _ in range(3000):
        data = bytearray(rng.choice(sound))
        data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.choice(data)])
        try:
            assert isinstance(read_pickled_dict(bytes(data)), dict)
        except ValueError:
            refused += 1
    assert refused > 1000


@formats
def test_image_folder(format, tmp_path):
    root, names = tmp_path / "in", ["cat/a.JPG", "cat/more/b.png", "dög/c.jpeg"]
    for name in [*names, "cat/._a.JPG", "cat/notes.txt", ".cache/d.png", "README.md"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(name.encode())
    made = convert.image_folder(root, tmp_path / "out", format, 2)
    records = list((TFRecordDataset if format == "tfrecord" else MindRecordDataset)(made.paths, made.features))
    assert records == [
        {"image": name.encode(), "label": label, "class_name": name[:3], "file_name": name}
        for name, label in zip(names, [0, 0, 1])
    ]
    made = convert.image_folder(root, tmp_path / "other", format, classes=["dög", "ant", "cat"])
    assert columns(made, format)["label"] == [2, 2, 0]
    with pytest.raises(ValueError, match="not among `classes`"):
        convert.image_folder(root, tmp_path / "bad", format, classes=["cat"])
    with pytest.raises(ValueError, match="format must be"):
        convert.image_folder(root, tmp_path / "bad", "parquet")
    for name, content, cause in [("cat/empty.png", b"", "is empty"), ("loose.png", b"x", "no class's folder")]:
        (root / name).write_bytes(content)
        with pytest.raises((CorruptRecordError, SchemaError), match=cause):
            convert.image_folder(root, tmp_path / "bad", format)
        (root / name).unlink()
