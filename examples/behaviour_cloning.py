"""Behaviour cloning on a mix of two unlike robots: normalised, with a history of frames and a chunk of actions.

    python examples/behaviour_cloning.py

It makes up two RLDS datasets whose robots steer a bright dot to the middle of the picture. As with real ones, their
cameras differ in size and name, their actions in width and unit, and only one reports its state. For real data, pass
`load` a directory such as ".../bridge_dataset/1.0.0".
"""

import io
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import torchrec_io as rio

HISTORY, CHUNK, SIDE, WIDEST = 2, 4, 16, 3
IMAGE, STATE, ACTION = "steps/observation/image", "steps/observation/state", "steps/action"


def load(directory, camera, split):
    """A record for each step: the observations up to it, and the normalised actions from it on."""
    stats = rio.TFDSDataset(directory, "train[:80%]", [ACTION]).describe(sample=None)[ACTION]
    mean, std = stats.per_dimension.mean, stats.per_dimension.std + 1e-8
    image = rio.Feature("uint8", (None, SIDE, SIDE, 3), encoding="image", resize=True)
    episodes = rio.TFDSDataset(directory, split, {camera: image, ...: ...}).rename({camera: IMAGE})
    episodes = episodes.map(lambda e: {ACTION: (e[ACTION] - mean) / std}, only=ACTION, features={ACTION: stats.feature})
    return episodes.windows({"steps/observation/": (1 - HISTORY, 0), ACTION: (0, CHUNK - 1)}, pad="both")


def batches(robots, split, size):
    return rio.mix([load(*robot, split) for robot in robots], weights=[2, 1], fill=True).batch(size)


def loss_of(policy, batch):
    """Steps past an episode's edge, a state that a robot lacks, and its actions' padding are all masked."""
    pictures = batch[IMAGE] / 255 * batch["steps/observation_mask"][:, :, None, None, None]
    seen = torch.cat([pictures.flatten(1), batch[STATE].flatten(1), batch[f"{STATE}_present"][:, None]], 1)
    is_real = batch[f"{ACTION}_mask"][:, :, None] & (torch.arange(WIDEST) < batch[f"{ACTION}_width"][:, None, None])
    return (policy(seen).view(-1, CHUNK, WIDEST) - batch[ACTION])[is_real].square().mean()


def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        robots = [
            make_up_robot(Path(folder, "arm"), "image", 32, [[1, 0, 0.5], [0, 1, 0.5]], has_state=True),
            make_up_robot(Path(folder, "rover"), "front_rgb", 48, [[300, 0], [0, 300]], has_state=False),
        ]
        train, held_out = rio.Loader(batches(robots, "train[:80%]", 32)), list(batches(robots, "train[80%:]", 256))
        inputs = HISTORY * (SIDE * SIDE * 3 + 2) + 1
        policy = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, CHUNK * WIDEST))
        optimizer, losses = torch.optim.Adam(policy.parameters(), 2e-3), []
        for epoch in range(1, 5):
            for batch in train:
                optimizer.zero_grad()
                (loss := loss_of(policy, batch)).backward()
                optimizer.step()
                losses.append(loss.item())
            with torch.no_grad():
                final = np.mean([loss_of(policy, batch).item() for batch in held_out])
            print(f"after epoch {epoch}, the held-out loss is {final:.4f}")
    return losses[0], final


def make_up_robot(directory, camera, side, gains, has_state, episodes=40):
    """Write a shard of episodes, and as much of `features.json` and `dataset_info.json` as reading needs."""
    directory.mkdir()
    rng, grid = np.random.default_rng(side), np.linspace(-1, 1, side)
    with rio.TFRecordWriter(directory / f"{directory.name}-train.tfrecord-00000-of-00001") as writer:
        for _ in range(episodes):
            places = rng.uniform(-0.8, 0.8, 2) * 0.85 ** np.arange(rng.integers(8, 14))[:, None]
            frames = []
            for y, x in places:
                dot = 255 * np.exp(-((grid[:, None] - y) ** 2 + (grid - x) ** 2) / 0.1)
                Image.fromarray(dot.astype(np.uint8)).convert("RGB").save(file := io.BytesIO(), "JPEG")
                frames.append(file.getvalue())
            state = {STATE: np.float32(places).ravel()} if has_state else {}
            writer.write({f"steps/observation/{camera}": frames, ACTION: np.float32(-places @ gains).ravel(), **state})

    def named(**features):
        return {"featuresDict": {"features": features}}

    def vector(size):
        return {"tensor": {"shape": {"dimensions": [size]}, "dtype": "float32"}}

    seen = {camera: {"image": {"shape": {"dimensions": [side, side, 3]}, "dtype": "uint8"}}}
    step = named(observation=named(**seen, **({"state": vector(2)} if has_state else {})), action=vector(len(gains[0])))
    info = {"name": directory.name, "splits": [{"name": "train", "shardLengths": [episodes]}]}
    (directory / "features.json").write_text(json.dumps(named(steps={"sequence": {"feature": step, "length": -1}})))
    (directory / "dataset_info.json").write_text(json.dumps(info))
    return directory, f"steps/observation/{camera}"


if __name__ == "__main__":
    main()
