"""Chains whose states are kept in `states_v1.json`. Run under a release, it prints such a file for that release."""

import itertools
import json
import tempfile

from support import ids_of, numbered

import torchrec_io as rio


def noise(item, rng):
    return {**item, "id": item["id"] * 1000 + rng.integers(1000)}


CHAINS = {
    "in order": lambda ds: ds.batch(4),
    "no seed": lambda ds: ds.shuffle().batch(4),
    "windowed": lambda ds: ds.shuffle(seed=3, window_bytes=400).batch(4, drop_last=True),
    "random map": lambda ds: ds.map(noise, rng=True).shuffle().batch(4).map(noise, rng=True),
    "tokens": lambda ds: ds.filter_length("x", max=20).shuffle(seed=1).batch(max_tokens=50, by="x"),
    "packed": lambda ds: ds.shuffle().pack("x", 30).batch(2).repeat(2),
    "endless": lambda ds: ds.shuffle().repeat().batch(5),
    "mixed": lambda ds: rio.mix([ds.slice(0, 5), ds.slice(5)], [1, 1], num_records=20).batch(max_tokens=40, by="x"),
    "unused seeds": lambda ds: rio.mix([ds.shuffle(seed=2), ds], [1, 2], seed=4).shuffle().batch(8),
}


def data(folder):
    return numbered(folder, [11, 20])


def resumed(ds, chain, state, rank, world):
    """The rest of the pass and all of the next, or the first steps of an endless one."""
    loader = rio.Loader(CHAINS[chain](ds).shard(rank, world))
    loader.load_state_dict(state)
    return [[ids_of(item) for item in itertools.islice(loader, 12)] for _ in range(1 + (chain != "endless"))]


if __name__ == "__main__":
    ds, lines = data(tempfile.mkdtemp()), []
    for name, chain in CHAINS.items():
        loader = rio.Loader(chain(ds).shard(0, 2))
        loader.set_epoch(1)
        list(itertools.islice(loader, 2))
        state = json.loads(json.dumps(loader.state_dict()))
        found = {"state": state, "on 2": resumed(ds, name, state, 1, 2), "on 3": resumed(ds, name, state, 2, 3)}
        lines.append(f"{json.dumps(name)}: {json.dumps(found, separators=(',', ':'))}")
    print("{\n" + ",\n".join(lines) + "\n}")
