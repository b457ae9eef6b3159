"""Missing shards and values, masks with a palette, and windows of windows."""

import re

import numpy as np
import pytest
from made_up import encoded, image, named, tensor, write_counted, write_directory, write_episodes
from PIL import Image
from support import all_ids, example, ints, strings

import torchrec_io as rio
from benchmarks.remote.server import Server


def test_the_error_for_missing_shards_names_a_split_that_reads_the_others(tmp_path):
    write_counted(tmp_path, 5, 1)
    (tmp_path / "made-train.tfrecord-00002-of-00005").unlink()
    with pytest.raises(FileNotFoundError, match=r"4 of the 5 shards.*00002-of-00005") as caught:
        rio.TFDSDataset(tmp_path)
    split = re.search("split='(.*?)'", str(caught.value))[1]
    assert split == "train[:2shard]+train[3:5shard]" and all_ids(rio.TFDSDataset(tmp_path, split)) == [0, 1, 3, 4]


def test_the_error_for_missing_shards_names_those_of_another_count(tmp_path):
    write_counted(tmp_path, 1, 1)
    (tmp_path / "made-train.tfrecord-00000-of-00001").rename(tmp_path / "made-train.tfrecord-00000-of-00008")
    with Server(tmp_path) as server:
        for folder in (tmp_path, server.url):
            with pytest.raises(FileNotFoundError, match=r"0 of the 1 shards.*00000-of-00008.*TFRecordDataset"):
                rio.TFDSDataset(folder)


def test_a_missing_optional_integer_is_minus_one(tmp_path):
    (label := tensor("int32"))["tensor"]["optional"] = True
    write_directory(tmp_path, named({"id": label}), [[example(id=ints(0)), example(other=ints(0))]])
    assert all_ids(rio.TFDSDataset(tmp_path)) == [0, -1]


@pytest.mark.parametrize("options", [{}, {"bits": 8}, {"transparency": 0}])
def test_a_palette_png_with_one_channel_gives_its_indices(tmp_path, options):
    mask = Image.fromarray(np.array([[0, 3]], np.uint8))
    mask.putpalette([0, 0, 0, 200, 0, 0, 0, 200, 0, 0, 0, 200])
    write_directory(tmp_path, named({"m": image(None, None, 1)}), [[example(m=strings(encoded(mask, **options)))]])

    def pixels(*arguments, **more):
        features = {"m": rio.Feature(*arguments, encoding="image", **more)} if arguments else None
        return rio.TFDSDataset(tmp_path, features=features, decode_images=True).head(1)[0]["m"].ravel().tolist()

    assert pixels() == pixels("int64", (1, 2, 1)) == [0, 3]
    assert pixels("uint8", (1, 4, 1), resize=True) == pixels("uint8", (1, 4, 1), resize="nearest") == [0, 0, 3, 3]
    assert pixels("uint8", (1, 2, 3)) == [0, 0, 0, 0, 0, 200]


@pytest.mark.parametrize(
    "between",
    [
        lambda ds: ds,
        lambda ds: ds.rename({"id": "episode"}).map(dict),
        lambda ds: ds.slice(0, 2),
        lambda ds: rio.concat(ds, ds),
        lambda ds: rio.zip(ds.rename({name: f"old/{name}" for name in ds.features}), ds),
    ],
)
def test_windows_of_windows_raise(tmp_path, between):
    windows = between(rio.TFDSDataset(write_episodes(tmp_path, [5, 6])).windows(3))
    with pytest.raises(ValueError, match=r"cannot come after windows\(\).*once"):
        windows.windows(2)
