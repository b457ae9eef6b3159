"""Windows equal slices of whole episodes, over any source, and cost only their own steps."""

import os
import runpy
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import EPISODE, encoded, episode, frame, write_directory, write_episodes
from support import ROOT, example, field, floats, ints, plain, strings, varint, write_payloads
from torch.utils.data import DataLoader

import torchrec_io as rio
from torchrec_io import Feature

pytestmark = pytest.mark.filterwarnings("ignore:.*give no window")
LENGTHS = [5, 1, 0, 9, 3, 4, 12]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_episodes(tmp_path_factory.mktemp("episodes"), LENGTHS)


def sliced(episodes, size, stride=1, pad=None, over="steps/"):
    """The windows, worked out from whole episodes."""
    windows = []
    for whole in plain(list(episodes)):
        count = len(next(value for name, value in whole.items() if name.startswith(over)))
        before, after = (size - 1 if pad in (edge, "both") else 0 for edge in ("start", "end"))
        for start in range(-before, count + after - size + 1, stride) if count else ():
            steps = range(start, start + size)
            picks = [min(max(t, 0), count - 1) for t in steps]
            windows.append({k: [v[t] for t in picks] if k.startswith(over) else v for k, v in whole.items()})
            windows[-1].update({"steps_mask": [0 <= t < count for t in steps]} if pad else {})
    return windows


def as_tfrecord(folder):
    features = rio.TFDSDataset(folder, decode_images=True).features
    return rio.TFRecordDataset(folder, features)


SOURCES = {
    "tfds": lambda folder: rio.TFDSDataset(folder, "train[1:]", decode_images=True),
    "undecoded": rio.TFDSDataset,
    "tfrecord": as_tfrecord,
    "subsets": lambda folder: as_tfrecord(folder).slice(None, None, -1).filter(lambda r: r["id"] != 3).enumerate(),
    "renamed": lambda folder: rio.TFDSDataset(folder).rename({"steps/t": "steps/time", "steps/word": "words"}),
    "concat": lambda folder: rio.concat(as_tfrecord(folder), rio.TFDSDataset(folder, decode_images=True)),
    "zip": lambda folder: rio.zip(*(rio.TFDSDataset(folder, features=[n]) for n in ("steps/t", "id", "steps/word"))),
    "mapped": lambda folder: as_tfrecord(folder).map(lambda r: {**r, "steps/t": -r["steps/t"]}),
}


@pytest.mark.parametrize("kind", SOURCES)
@settings(max_examples=12)
@given(st.integers(1, 6), st.integers(1, 4), st.sampled_from([None, "start", "end", "both"]), st.randoms())
def test_windows_are_slices_of_episodes(folder, kind, size, stride, pad, random):
    ds = SOURCES[kind](folder)
    windows, wanted = ds.windows(size, stride, pad=pad), sliced(ds, size, stride, pad)
    assert plain(windows.head(4)) == wanted[:4]
    assert len(windows) == len(wanted) and plain(list(windows)) == wanted
    picks = random.choices(range(len(wanted)), k=6)
    assert plain(windows.indexed().__getitems__(picks)) == [wanted[i] for i in picks]


def test_feature_lists_fixed_lengths_and_other_wire_forms(tmp_path):
    def record(n, unpacked):
        t = field(3, *(b"\x08" + varint(n + k) for k in range(4))) if unpacked else ints(*range(n, n + 4))
        lists = {"steps/x": [floats(n, k) for k in range(4)], "steps/y": [ints(*range(k)) for k in range(4)]}
        uneven = [ints(1, 2, 3), ints(4)] if n == 2 else [ints(k) for k in range(4)]
        return example(**lists, **{"steps/t": t, "steps/z": uneven, "note": strings(b"n" * n)})

    for number in range(2):
        write_payloads(tmp_path / f"{number}.tfrecord", [record(n, number and n == 1) for n in range(3)])
    ds = rio.TFRecordDataset(tmp_path, {"steps/z": Feature("int64", (None,)), ...: ...})
    windows, wanted = ds.windows(2, pad="end"), sliced(ds, 2, pad="end")
    assert plain(list(windows)) == wanted == [plain(windows.indexed()[i]) for i in range(24)]


def test_batches_have_fixed_shapes_and_share_no_memory(folder):
    ds = rio.TFDSDataset(folder, decode_images=True).windows(3, pad="start")
    batch = next(iter(ds.batch(4)))
    assert list(batch) == ["id", "steps/action", "steps/image", "steps/t", "steps/word", "steps_mask"]
    assert batch["steps/image"].shape == (4, 3, 3, 4, 3) and batch["steps/word"][1] == ["", "", "w"]
    first, second = ds.head(2)
    assert not np.shares_memory(first["steps/image"], second["steps/image"])


def test_mixed_shuffled_sharded_and_resumed(folder, tmp_path):
    parts = [rio.TFDSDataset(f, decode_images=True) for f in (folder, write_episodes(tmp_path, [10, 18], first=100))]
    ds = rio.mix([part.windows(2, pad="start") for part in parts], [34, 28]).batch(5)
    batches = [b for rank in range(2) for b in DataLoader(ds.shard(rank, 2), batch_size=None, num_workers=2 * rank)]
    steps = [1000 * n + t for n, count in [*enumerate(LENGTHS), (100, 10), (101, 18)] for t in range(count)]
    assert sorted(t for batch in batches for t in batch["steps/t"][:, 1].tolist()) == steps
    for batch in batches:
        assert plain(batch["steps/image"][:, 1]) == [
            plain(frame(*divmod(t, 1000))) for t in plain(batch["steps/t"][:, 1])
        ]

    rest = iter(ds)
    next(rest)
    state, rest = ds.state_dict(), plain(list(rest))
    ds.load_state_dict(state)
    assert plain(list(ds)) == rest


@pytest.mark.parametrize("kind", ["tfds", "tfrecord", "images only"])
def test_only_the_windows_images_are_decoded(tmp_path, kind):
    images = strings(*(b"junk" if t == 4 else encoded(frame(0, t)) for t in range(6)))
    write_directory(tmp_path, EPISODE, [[episode(0, 2), episode(1, 6, **{"steps/image": images})]])
    names = ["steps/image"] if kind == "images only" else None
    ds = as_tfrecord(tmp_path) if kind == "tfrecord" else rio.TFDSDataset(tmp_path, "train", names, decode_images=True)
    windows = ds.enumerate().slice(1).windows(2).indexed()
    assert plain(windows[2]["steps/image"]) == plain([frame(0, 2), frame(0, 3)])
    with pytest.raises(rio.CorruptRecordError, match=r"record 1, .*'steps/image'.*junk"):
        windows[3]


def test_a_window_reads_and_checks_just_its_own_bytes(tmp_path):
    write_episodes(tmp_path, [30], shards=1)
    windows, path = rio.TFDSDataset(tmp_path).windows(2).indexed(), next(tmp_path.glob("made-*"))
    intact, stat = plain(windows[0]), path.stat()
    path.write_bytes(path.read_bytes().replace(b"w" * 29, b"w" * 28 + b"x"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert plain(windows[0]) == intact
    with pytest.raises(rio.CorruptRecordError, match=r"record 0, .*'steps/word'.*CRC"):
        windows[28]
    with pytest.raises(rio.CorruptRecordError, match="CRC"):
        len(rio.TFDSDataset(tmp_path).windows(2))


@pytest.mark.parametrize("mapped", [False, True])
def test_step_features_must_agree(tmp_path, mapped):
    write_directory(tmp_path, EPISODE, [[episode(0, 3), episode(1, 3, **{"steps/action": floats(*range(8))})]])
    ds = rio.TFDSDataset(tmp_path, features=["steps/t", "steps/action"])
    with pytest.raises(rio.SchemaError, match=r"record 1, .*'steps/action': has 4 steps in an episode of 3"):
        list((ds.map(dict) if mapped else ds).windows(2))


def test_an_episode_that_lacks_the_measured_feature_is_not_taken_for_empty(tmp_path):
    write_directory(tmp_path, EPISODE, [[episode(0, 3), episode(1, 3, **{"steps/t": ints()})]])
    with pytest.raises(rio.SchemaError, match=r"record 1, .*has 3 steps in an episode of 0"):
        len(rio.TFDSDataset(tmp_path).windows(2))


def test_misuse(folder):
    ds = rio.TFDSDataset(folder)
    with pytest.raises(rio.SchemaError, match=r"over='step/' starts the name of no step feature.*steps/t"):
        len(ds.windows(2, over="step/"))
    with pytest.raises(rio.SchemaError, match=r"'id'.*no axis of steps"):
        len(ds.windows(2, over=["steps/", "id"]))
    with pytest.raises(ValueError, match="pad must be"):
        ds.windows(2, pad="left")
    with pytest.raises(ValueError, match=r"ds\.windows\(\.\.\.\)\.shuffle"):
        ds.shuffle().windows(2)
    with pytest.warns(UserWarning, match="2 of 7 episodes have fewer than 4 steps"):
        len(ds.windows(4))


def test_the_behaviour_cloning_example_learns(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["behaviour_cloning.py"])
    first, last = runpy.run_path(str(ROOT / "examples" / "behaviour_cloning.py"))["main"]()
    assert last < first / 3
