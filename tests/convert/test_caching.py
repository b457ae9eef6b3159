import json
import multiprocessing
import os
import random
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import all_ids, length_of, numbered, plain
from test_convert_datasets import assert_same, awkward

import torchrec_io as rio
from torchrec_io import Feature
from torchrec_io.storage import claims
from torchrec_io.storage.folders import folder_at

FORK = multiprocessing.get_context("fork")


def doubled(record):
    return {"id": record["id"], "x": record["x"] * 2}


def expected(count):
    return [{"id": i, "x": [2 * i] * length_of(i)} for i in range(count)]


def test_every_kind_of_stored_feature_comes_back(tmp_path):
    data = awkward(tmp_path)
    for _ in range(2):
        cached = data.cache(tmp_path / "kept")
        assert_same(list(cached), list(data))
    for ours, theirs in zip(cached.batch(8), data.batch(8), strict=True):
        assert_same(ours, theirs)


def test_every_kind_of_result_gives_the_batches_that_it_gave(tmp_path):
    def change(record):
        n = int(record["id"])
        return {
            "third": n / 3,
            "flag": n > 3,
            "pixels": np.full((n % 2 + 1, 2, 3), n, "uint8"),
            "bytes": np.arange(n % 3, dtype="uint8"),
            "half": torch.full((n % 3 + 1,), 0.5, dtype=torch.bfloat16),
            "tags": ["é"] * (n % 3),
            "late": [0.1] * (n // 7),
            "boxes": [[n / 7, 0.1, 0.2, 0.3]] * (n % 3),
            "spans": [[n, n + 1]] * (n % 2 + 1),
            "deep": [[[n], [1, 2]], [[3]]],
        }

    data = numbered(tmp_path / "in", 40).map(change)
    for ours, theirs in zip(data.cache(tmp_path / "kept").batch(20), data.batch(20), strict=True):
        assert plain(ours) == plain(theirs)
        assert {n: v.dtype for n, v in ours.items() if n != "tags"} == {
            n: v.dtype for n, v in theirs.items() if n != "tags"
        }


def test_fixed_pixels_are_raw_and_a_late_none_is_a_missing_value(tmp_path):
    features = {"image": Feature("uint8", (2, 2, 3)), ...: ...}

    def change(record):
        return {"image": np.full((2, 2, 3), 7, "uint8"), "label": None if record["id"] == 101 else 5}

    data = numbered(tmp_path / "in", 200).map(change, features=features)
    for _ in range(2):
        (batch,) = data.cache(tmp_path / "kept").batch(200)
        assert list(batch) == ["image", "label", "label_present"]
        assert batch["label"][100:102].tolist() == [5, -1] and batch["label_present"].sum() == 199
    assert rio.TFRecordDataset(tmp_path / "kept").head(1)[0]["image"] == bytes([7] * 12)


@pytest.mark.parametrize("way", ["here", "threads", "workers", "executor"])
def test_maps_may_drop_and_multiply_records_and_workers_change_nothing(way, tmp_path, forking):
    times = 3
    data = numbered(tmp_path / "in", [70, 30]).map(lambda record: record if record["id"] % 50 > 20 else None)
    data = data.map(lambda rows: {"id": np.repeat(rows["id"], times)}, batched=True)
    with ThreadPoolExecutor(2) as pool:
        options = {"workers": {"num_workers": 2}, "executor": {"executor": pool}}.get(way, {})
        cached = (data.threads(2) if way == "threads" else data).cache(tmp_path / "kept", **options)
    assert all_ids(cached) == [i for i in range(100) if i % 50 > 20 for _ in range(times)]


def test_a_second_call_maps_only_a_sample_even_before_a_filter(tmp_path):
    calls = []

    def chain(most=9):
        data = numbered(tmp_path / "in", 600) if not calls else rio.TFRecordDataset(tmp_path / "in")
        data = data.map(lambda record: calls.append(1) or doubled(record)).filter(lambda record: record["id"] % 2)
        return data.filter_length("x", max=most).cache(tmp_path / "kept")

    wanted = [record for record in expected(600) if record["id"] % 2 and len(record["x"]) <= 9]
    assert plain(list(chain())) == wanted and len(calls) < 660
    del calls[1:]
    assert plain(list(chain())) == wanted and len(calls) < 30
    with pytest.raises(ValueError, match="stale"):
        chain(10)


def test_earlier_settings_apply_to_the_cache(tmp_path):
    data = numbered(tmp_path / "in", 50).map(doubled)
    part = data.shuffle(seed=1).shard(1, 2).repeat(2).cache(tmp_path / "kept")
    whole = data.cache(tmp_path / "kept")
    assert all_ids(whole) == list(range(50))
    assert all_ids(part) == all_ids(whole.shuffle(seed=1).shard(1, 2).repeat(2))
    assert sorted(all_ids(whole.pack("x", 32).batch(2))) == list(range(50))
    with pytest.raises(ValueError, match=r"ds.cache\(...\).batch"):
        data.batch(2).cache(tmp_path / "other")


def test_no_records(tmp_path):
    data = numbered(tmp_path / "in", 20)
    assert list(data.slice(0, 0).cache(tmp_path / "a")) == list(data.map(lambda _: None).cache(tmp_path / "b")) == []


@pytest.mark.parametrize(
    "edited",
    [
        lambda ds: ds.map(lambda record: {"v": record["id"] / 3 + 1e-9}),
        lambda ds: ds.map(lambda record: {"v": np.float32(record["id"] / 3)}),
        lambda ds: ds.map(lambda record: {"w": record["id"] / 3}),
        lambda ds: ds.map(lambda record: {"v": record["id"] / 3} if record["id"] % 2 else None),
        lambda ds: ds.map(lambda record: {"v": record["id"] / 3}, features={"v": Feature("float64", optional=True)}),
        lambda ds: ds.slice(1).map(lambda record: {"v": record["id"] / 3}),
    ],
)
def test_an_edit_raises_and_names_the_fix_but_rounding_does_not(edited, tmp_path):
    data = numbered(tmp_path / "in", 40)
    data.map(lambda record: {"v": record["id"] / 3}).cache(tmp_path / "kept")
    data.map(lambda record: {"v": np.nextafter(record["id"] / 3, 0)}).cache(tmp_path / "kept")
    with pytest.raises(ValueError, match=r"kept' is stale.*Delete the folder"):
        edited(data).cache(tmp_path / "kept")


def test_other_data_raises(tmp_path):
    numbered(tmp_path / "in", 40).cache(tmp_path / "kept")
    with pytest.raises(ValueError, match="other data"):
        numbered(tmp_path / "in", 40, first=1).cache(tmp_path / "kept")


def test_a_random_map_raises_before_anything_is_written(tmp_path):
    data, state = numbered(tmp_path / "in", 40), random.getstate()
    for chain in data.map(lambda _: {"v": random.random()}), data.map(lambda record, _: record, rng=True):
        with pytest.raises(ValueError, match=r"random.*ds.cache\(path\).map"):
            chain.cache(tmp_path / "kept")
    assert os.listdir(tmp_path) == ["in"] and random.getstate() == state


@pytest.mark.parametrize("later", [0.5, "a", [1]])
def test_a_result_of_another_type_names_its_record(later, tmp_path):
    data = numbered(tmp_path / "in", 40).map(lambda record: {"v": later if record["id"] == 21 else 1})
    with pytest.raises(rio.SchemaError, match=r"record 21.*'v'"):
        data.cache(tmp_path / "kept")
    assert not (tmp_path / "kept" / "cache.json").exists()


def test_a_map_that_cannot_be_stored_can_be_mended(tmp_path):
    data = numbered(tmp_path / "in", 20)
    with pytest.raises(rio.SchemaError, match="holds a dict"):
        data.map(lambda record: {"all": record}).cache(tmp_path / "kept")
    assert plain(list(data.map(doubled).cache(tmp_path / "kept"))) == expected(20)
    assert [path.suffix for path in (tmp_path / "kept").glob(".*")] == [".index"]


@pytest.mark.parametrize("name", ["notes.txt", "cache.json"])
def test_files_of_others_are_left_alone(name, tmp_path):
    data = numbered(tmp_path / "in", 4)
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / name).write_text("{}")
    with pytest.raises(FileExistsError, match="new or empty"):
        data.cache(tmp_path / "kept")
    assert [(path.name, path.read_text()) for path in (tmp_path / "kept").iterdir()] == [(name, "{}")]


def test_a_lost_shard_is_written_again_and_a_short_one_raises(tmp_path):
    data = numbered(tmp_path / "in", 40).map(doubled)
    data.cache(tmp_path / "kept")
    shard = min((tmp_path / "kept").glob("*.tfrecord"))
    shard.unlink()
    assert plain(list(data.cache(tmp_path / "kept"))) == expected(40)
    shard.write_bytes(b"")
    with pytest.raises(rio.CorruptRecordError, match="40 were written"):
        data.cache(tmp_path / "kept")


def logged(folder, pause=0.0, fatal=None):
    """`doubled`, which notes who ran it, and which kills a process if it is given the record `fatal`."""
    owner = os.getpid()

    def run(record):
        with open(folder / f"calls-{owner}", "a") as out:
            out.write(f"{record['id']} {os.getpid()}\n")
        if record["id"] == fatal and list(Path(folder).glob("kept/*.tfrecord")):
            os.kill(owner, signal.SIGKILL)
        time.sleep(pause)
        return doubled(record)

    return run


def calls(folder):
    return [path.read_text().splitlines() for path in folder.glob("calls-*")]


@pytest.mark.parametrize("workers", [0, 2])
def test_it_goes_on_after_sigkill(workers, tmp_path):
    data = numbered(tmp_path / "in", 640)
    run = FORK.Process(target=lambda: data.map(logged(tmp_path, 0, 500)).cache(tmp_path / "kept", num_workers=workers))
    run.start()
    run.join(60)
    assert run.exitcode == -signal.SIGKILL
    with pytest.raises(FileNotFoundError, match="lacks"):
        rio.TFRecordDataset(tmp_path / "kept")
    assert plain(list(data.map(logged(tmp_path)).cache(tmp_path / "kept"))) == expected(640)
    assert len((tmp_path / f"calls-{os.getpid()}").read_text().splitlines()) < 320
    assert not list((tmp_path / "kept").glob(".*.part"))


def as_rank(rank, folder, path, options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    data = rio.TFRecordDataset(folder / "in").map(logged(folder, 0.003))
    len(data)
    dist.barrier()
    cached = data.shuffle().cache(path, storage_options=options)
    (folder / f"got-{rank}").write_text(json.dumps(plain(list(cached))))
    dist.destroy_process_group()


@pytest.mark.parametrize("store", ["folder", "s3"])
def test_two_ranks_share_the_work(store, tmp_path, request):
    numbered(tmp_path / "in", 160).cache(tmp_path / "warm")
    where = (tmp_path / "kept", None)
    if store == "s3":
        where = (f"{request.getfixturevalue('bucket')}/kept", request.getfixturevalue("s3_options"))
    ranks = [FORK.Process(target=as_rank, args=(rank, tmp_path, *where)) for rank in range(2)]
    for step in ("start", "join"):
        for rank in ranks:
            getattr(rank, step)()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    got = [record for rank in range(2) for record in json.loads((tmp_path / f"got-{rank}").read_text())]
    assert sorted(got, key=lambda record: record["id"]) == expected(160)
    assert min(map(len, calls(tmp_path))) > 32 and sum(map(len, calls(tmp_path))) < 160 + 2 * 21 + 33


def test_the_lease_of_a_dead_process_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "PATIENCE_SECONDS", 0.2)
    store, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    store.pipe(f"{url}/{claims.LEASE}1", b"gone")
    assert plain(list(numbered(tmp_path / "in", 40).map(doubled).cache(url))) == expected(40)
    assert not [name for name in store.ls(url, detail=False) if "lease" in name or name.endswith(".part")]


def test_the_lease_of_a_live_process_is_not(monkeypatch):
    monkeypatch.setattr(claims, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(claims, "RENEWAL_SECONDS", 0.01)
    folder = folder_at(f"memory://{uuid.uuid4().hex}", None)
    with claims.claims_in(folder) as holder, claims.claims_in(folder) as other:
        assert holder.take(0)
        holder.keep()
        for _ in range(2):
            assert not other.take(0)
            time.sleep(0.6)
    assert not folder.names()


def test_tensorflow_reads_the_shards(tmp_path, oracle):
    data = numbered(tmp_path / "in", 40).map(lambda r: doubled(r) | {"pixels": np.full((2, 1, 3), r["id"], "uint8")})
    data.cache(tmp_path / "kept")
    code = """if True:
        import glob, json, sys, tensorflow as tf
        spec = {"id": tf.io.FixedLenFeature([], tf.int64), "x": tf.io.RaggedFeature(tf.int64)}
        spec["pixels"] = tf.io.FixedLenFeature([], tf.string)
        rows = [tf.io.parse_single_example(r, spec) for r in tf.data.TFRecordDataset(sorted(glob.glob(sys.argv[1])))]
        rows = [row | {"pixels": tf.io.parse_tensor(row["pixels"], tf.uint8)} for row in rows]
        print(json.dumps([{name: value.numpy().tolist() for name, value in row.items()} for row in rows]))
    """
    assert json.loads(oracle("tensorflow", code, tmp_path / "kept" / "*.tfrecord")) == plain(list(data))
