"""Windows with a range for each prefix, goals, and windows over arrays that are stored in one value."""

import collections
import os
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import write_episodes
from support import example, plain, strings, write_payloads
from test_windows import LENGTHS, SOURCES, sliced
from torch.utils.data import DataLoader

import torchrec_io as rio
from torchrec_io import Feature

pytestmark = pytest.mark.filterwarnings("ignore:.*give no window")
RANGES = st.tuples(st.integers(-3, 3), st.integers(-3, 3)).map(sorted)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_episodes(tmp_path_factory.mktemp("episodes"), LENGTHS)


def around(episodes, ranges, stride, pad):
    """The windows, worked out from whole episodes, each with its episode."""
    offsets = [offset for both in ranges.values() for offset in both]
    for whole in plain(list(episodes)):
        count = len(whole[next(name for name in whole if name.startswith("steps/"))])
        fits_start = [t for t in range(count) if pad in ("start", "both") or t + min(offsets) >= 0]
        for t in [t for t in fits_start if pad in ("end", "both") or t + max(offsets) < count][::stride]:
            window = {name: value[t] if name.startswith("steps/") else value for name, value in whole.items()}
            for prefix, (first, last) in sorted(ranges.items()):
                steps = range(t + first, t + last + 1)
                for name in filter(lambda name: name.startswith(prefix), whole):
                    window[name] = [whole[name][min(max(step, 0), count - 1)] for step in steps]
                window[f"{prefix.rstrip('/')}_mask"] = [0 <= step < count for step in steps]
            yield {**window, "step": t}, whole


@pytest.mark.parametrize("kind", SOURCES)
@settings(max_examples=8)
@given(RANGES, st.none() | RANGES, st.integers(1, 3), st.sampled_from([None, "start", "end", "both"]), st.randoms())
def test_each_prefix_gets_its_range_and_a_goal_comes_from_later(folder, kind, own, others, stride, pad, random):
    ds, ranges = SOURCES[kind](folder), {"steps/t": own, **({"steps/": others} if others else {})}
    wanted = list(around(ds, ranges, stride, pad))
    assert plain(list(ds.windows(ranges, stride, pad=pad))) == [window for window, _ in wanted]
    windows, picks = ds.windows(ranges, stride, pad=pad, goal="steps/"), random.choices(range(len(wanted)), k=5)
    found = plain([*windows, *windows.indexed().__getitems__(picks)])
    for record, (window, whole) in zip(found, [*wanted, *(wanted[i] for i in picks)], strict=True):
        steps, goal = {name: v for name, v in whole.items() if name.startswith("steps/")}, record.pop("goal_step")
        assert goal > window["step"] or goal == window["step"] == len(next(iter(steps.values()))) - 1
        assert record == {**window, **{f"{name}_goal": values[goal] for name, values in steps.items()}}


def test_a_cache_of_pixels_gives_the_same_windows(folder, tmp_path):
    ds, ranges = rio.TFDSDataset(folder, decode_images=True), {"steps/image": (-1, 0), "steps/action": (0, 2)}
    cached = ds.cache(tmp_path / "pixels").windows(ranges, pad="both")
    assert plain(list(cached)) == [window for window, _ in around(ds, ranges, 1, "both")]


def test_stored_states_keep_their_fingerprint_and_order(folder):
    windows = rio.TFDSDataset(folder).windows(3, 2, pad="both")
    assert windows.source.fingerprint == "4f5042061e896b5c"
    assert [int(r["steps/t"][1]) for r in windows.shuffle(seed=1)][:8] == [1, 4001, 3001, 6011, 6009, 6005, 3005, 1000]


def test_goals_are_uniform_new_in_each_pass_and_resume_exactly(folder):
    ds = rio.TFDSDataset(folder, features=["steps/t"]).slice(0, 1).windows(1, goal="steps/t")
    drawn = [(int(r["steps/t"][0]), int(r["steps/t_goal"])) for r in ds.repeat(400)]
    counts = collections.Counter(goal for step, goal in drawn if step == 0)
    assert sorted(counts) == [1, 2, 3, 4] and all(70 < count < 130 for count in counts.values())
    assert len(set(zip(drawn[::5], drawn[1::5]))) == 4 * 3

    ds = rio.TFDSDataset(folder).windows({"steps/t": (0, 1)}, goal="steps/t").shuffle(seed=0).batch(4)
    next(rest := iter(ds))
    state, rest = ds.state_dict(), plain(list(rest))
    (loader := rio.Loader(ds, num_workers=2)).load_state_dict(state)
    assert plain(list(loader)) == rest


def test_a_window_and_its_goal_come_from_one_call_of_a_map(folder):
    calls = iter(range(1000))
    ds = rio.TFDSDataset(folder).map(lambda r: {"steps/a": (x := 0 * r["steps/t"] + next(calls)), "steps/b": x})
    for window in ds.windows({"steps/a": (-1, 0), "steps/b": (1, 1)}, goal="steps/a"):
        assert window["steps/a"][0] == window["steps/b"][0] == window["steps/a_goal"]


class Shift(rio.transforms.Transform):
    inputs, is_random, is_stepwise = ("steps/t", "steps/action"), True, True

    def features(self, given):
        return given

    def apply(self, columns, seeds):
        pairs = zip(columns["steps/t"].rows(), columns["steps/action"].rows(), seeds % 1000)
        times, actions = zip(*((t + seed, action + (t + seed)[:, None]) for t, action, seed in pairs))
        return {"steps/t": times, "steps/action": actions}


@pytest.mark.parametrize("last", [0, 2])
def test_a_random_transform_draws_once_for_a_window_and_its_goal(folder, last):
    episode = rio.TFDSDataset(folder, features=Shift.inputs).slice(0, 1).map(Shift())
    ds = episode.windows({"steps/t": (0, 0), "steps/action": (0, last)}, pad="end", goal="steps/t").shuffle(seed=0)
    shifts = [int(window["steps/t"][0] - window["step"]) for window in ds]
    assert len(set(shifts)) == 5
    for window in ds:
        assert window["steps/t_goal"] - window["goal_step"] == window["steps/t"][0] - window["step"]
        assert window["steps/action"][0, 0] == window["steps/t"][0]


def test_steps_that_vary_lose_just_their_first_axis(tmp_path):
    arrays = [np.arange(6 * n).reshape(3, n, 2) for n in (1, 2)]
    with rio.TFRecordWriter(tmp_path / "d") as writer:
        writer.write_batch([{"steps/t": [0, 1, 2], "steps/x": x, "steps/y": [[1], [], [2, 3]]} for x in arrays])
    ds = rio.TFRecordDataset(writer.paths, {"steps/x": Feature("int64", (None, None, 2), encoding="tensor"), ...: ...})
    batch = next(iter(ds.windows({"steps/t": (0, 0)}).batch(6)))
    assert batch["steps/x_length"].tolist() == [1, 1, 1, 2, 2, 2] and plain(batch["steps/x"][3:]) == plain(arrays[1])
    assert batch["steps/y_length"].tolist() == [1, 0, 2] * 2


def test_misuse(folder):
    ds = rio.TFDSDataset(folder)
    for ranges, error in [({}, TypeError), ({"steps/": 2}, TypeError), ({"steps/": (1, 0)}, ValueError)]:
        with pytest.raises(error, match=r"prefix|'steps/'"):
            ds.windows(ranges)
    with pytest.raises(rio.SchemaError, match=r"the prefix 'steps/actions' .*steps/action"):
        len(ds.windows({"steps/actions": (0, 1)}))
    with pytest.raises(rio.SchemaError, match="goal='id' starts the name of no step feature"):
        len(ds.windows(2, goal="id"))


FORMS = {
    "raw": lambda x: x.tobytes(),
    "raw by step": lambda x: [step.tobytes() for step in x],
    "raw in a list": lambda x: [[step.tobytes()] for step in x],
    "raw in pairs": lambda x: [x[t : t + 2].tobytes() for t in range(0, len(x), 2)],
    "tensor": lambda x: x,
    "tensor of another dtype": lambda x: x.astype(np.int64),
}


def arrays_as(path, form, lengths):
    arrays = [np.arange(6 * n, dtype=np.int32).reshape(n, 3, 2) + 1000 * n for n in lengths]
    with rio.TFRecordWriter(path) as writer:
        writer.write_batch([{"id": len(x), "steps/x": FORMS[form](x)} for x in arrays])
    feature = Feature("int32", (None, 3, 2), encoding=form.split()[0])
    return rio.TFRecordDataset(path, {"id": ..., "steps/x": feature}), arrays


@pytest.mark.parametrize("form", FORMS)
def test_windows_of_arrays_are_slices(tmp_path, form):
    ds, arrays = arrays_as(tmp_path / "d", form, [4, 1, 2, 7])
    assert plain([r["steps/x"] for r in ds]) == plain(arrays)
    windows, wanted = pickle.loads(pickle.dumps(ds.windows(2, pad="start"))), sliced(ds, 2, pad="start")
    assert plain(windows.head(20)) == plain(list(windows)) == wanted == [plain(windows.indexed()[i]) for i in range(14)]
    batches = DataLoader(ds.windows(2).batch(20), None, num_workers=int(form == "raw"))
    assert plain(next(iter(batches))["steps/x"]) == [window["steps/x"] for window in sliced(ds, 2)]


@pytest.mark.parametrize("form", ["raw", "raw by step", "raw in a list", "tensor"])
def test_a_window_of_an_array_reads_and_checks_just_its_own_bytes(tmp_path, form):
    ds, (array,) = arrays_as(path := tmp_path / "d", form, [30])
    windows, stat = ds.windows(2).indexed(), path.stat()
    assert plain(windows[20]["steps/x"]) == plain(array[20:22])
    path.write_bytes(path.read_bytes().replace(array[20].tobytes(), array[0].tobytes()))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert plain([windows[i]["steps/x"] for i in (18, 21)]) == plain([array[18:20], array[21:23]])
    with pytest.raises(rio.CorruptRecordError, match=r"record 0, .*'steps/x'.*CRC"):
        windows[19]


@pytest.mark.parametrize(("size", "cause"), [(16, "has 2 steps in an episode of 3"), (20, "do not fit shape")])
def test_an_array_of_another_size_is_named(tmp_path, size, cause):
    records = [example(**{"steps/t": strings(b"a", b"b", b"c"), "steps/x": strings(bytes(n))}) for n in (24, size)]
    features = {"steps/t": ..., "steps/x": Feature("int32", (None, 2), encoding="raw")}
    with pytest.raises(rio.SchemaError, match=rf"record 1, .*'steps/x'.*{cause}"):
        list(rio.TFRecordDataset(write_payloads(tmp_path / "d", records), features).windows(2))
