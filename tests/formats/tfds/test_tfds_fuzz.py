"""Mutated episodes, images and metadata either read soundly or raise a `RecordError`. FUZZ_ROUNDS sets how many."""

import contextlib
import copy
import json
import os
import random

import numpy as np
import pytest
from made_up import EPISODE, STEP, encoded, episode, image, named, sequence, tensor, write_directory
from support import example, ints, strings

import torchrec_io as rio
from torchrec_io.columns.blobs import Blobs
from torchrec_io.columns.codecs.encodings import DECODERS
from torchrec_io.errors import RowError

pytestmark = pytest.mark.filterwarnings("ignore")
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 100))


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 10, 18, 127, 128, 255, rng.randrange(256)])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


def test_mutated_episodes(tmp_path):
    extra = {"steps/lists/ragged_flat_values": ints(1, 2, 3), "steps/lists/ragged_row_lengths_0": ints(2, 0, 1)}
    extra |= {"steps/grid/value": strings(b"ab", b"", b"abcd"), "steps/grid/shape": ints(1, 2, 0, 3, 2, 2)}
    extra |= {"steps/image": strings(b"a", b"bb", b"c"), "steps/raw": strings(b"ab", b"cd", b"ef")}
    more = {"lists": sequence(tensor("int64")), "grid": tensor("uint8", None, None, encoding="bytes")}
    features = named({"steps": sequence(named({**STEP, **more, "raw": tensor("uint8", 2, encoding="bytes")}))})
    rng, intact, compared = random.Random(0), episode(1, 3, **extra), 0
    for number in range(ROUNDS):
        ds = rio.TFDSDataset(write_directory(tmp_path / str(number), features, [[intact, mutated(intact, rng)]]))
        with contextlib.suppress(rio.RecordError):
            window = ds.windows(2, pad="both").indexed()[-2]
            np.testing.assert_equal(window, {k: v[-2:] for k, v in ds.indexed()[1].items()} | {"steps_mask": [1, 1]})
            compared += 1
    assert 0 < compared < ROUNDS


def test_mutated_images():
    pixels, rng, refused = np.random.default_rng(0).integers(0, 256, (9, 11, 3), np.uint8), random.Random(0), 0
    files = [encoded(pixels, kind) for kind in ("JPEG", "JPEG", "PNG", "BMP", "GIF", "WEBP")]
    for _ in range(10 * ROUNDS):
        shape, resize = rng.choice([((9, 11, 3), None), ((None, None, None), None), ((4, 4, 3), True)])
        feature = rio.Feature("uint8", shape, encoding="image", resize=resize)
        try:
            values, _, shapes = DECODERS["image"](Blobs.of([mutated(rng.choice(files), rng)]), feature)
            assert len(values) == shapes.prod()
        except RowError:
            refused += 1
    assert 0 < refused < 10 * ROUNDS


def test_mutated_metadata(tmp_path):
    def changed(node):
        if not isinstance(node, dict | list) or not node or rng.random() < 0.12:
            return rng.choice([None, 0, -1, -7, "", "x", "-1", "0", "99999999999", 1.5, True, [], {}, [[]], {"a": 1}])
        node, key = copy.copy(node), rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        node[key] = changed(node[key])
        return node

    rng, read = random.Random(0), 0
    features = named({**EPISODE["featuresDict"]["features"], "photo": image(None, None, 3)})
    record = episode(1, 3) + example(photo=strings(encoded(np.zeros((2, 2, 3), np.uint8))))
    write_directory(tmp_path, features, [[record]])
    originals = {path: path.read_text() for path in sorted(tmp_path.glob("*.json"))}
    for _ in range(3 * ROUNDS):
        path = rng.choice(list(originals))
        path.write_text(json.dumps(changed(json.loads(originals[path]))))
        try:
            read += len(list(rio.TFDSDataset(tmp_path, decode_images=True).windows(2).batch(2)))
        except (rio.RecordError, FileNotFoundError):
            pass
        except ValueError as error:
            assert "has no split" in str(error)
        path.write_text(originals[path])
    assert read
