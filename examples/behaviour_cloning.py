"""Behaviour cloning on a mix of two RLDS datasets, from windows of their steps.

    python examples/behaviour_cloning.py

It makes up two robots that each steer a bright dot to the middle of the picture. Their cameras differ in size and
name, as those of real datasets do. For real data, pass `load` a directory such as ".../bridge_dataset/1.0.0".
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

HISTORY, SIDE = 2, 16


def load(directory, camera, split):
    """A window for each step: it and those before it, under the same names and sizes for every robot."""
    image = rio.Feature("uint8", (None, SIDE, SIDE, 3), encoding="image", resize=True)
    episodes = rio.TFDSDataset(directory, split, features={camera: image, "steps/action": ...})
    return episodes.rename({camera: "steps/image"}).windows(HISTORY, pad="start")


def loss_of(policy, batch):
    pictures = batch["steps/image"] / 255 * batch["steps_mask"][:, :, None, None, None]
    return nn.functional.mse_loss(policy(pictures), batch["steps/action"][:, -1])


def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        robots = {Path(folder, "arm"): ("image", 32), Path(folder, "rover"): ("front_rgb", 48)}
        for directory, (camera, side) in robots.items():
            make_up_dataset(directory, camera, side)
        cameras = {directory: f"steps/observation/{camera}" for directory, (camera, _) in robots.items()}
        train = rio.mix([load(*robot, "train[:80%]") for robot in cameras.items()], weights=[2, 1]).batch(32)
        held_out = rio.concat(*(load(*robot, "train[80%:]") for robot in cameras.items())).batch(256)

        policy = nn.Sequential(nn.Flatten(), nn.Linear(HISTORY * SIDE * SIDE * 3, 64), nn.ReLU(), nn.Linear(64, 2))
        optimizer, losses = torch.optim.Adam(policy.parameters(), 2e-3), []
        for epoch in range(5):
            with torch.no_grad():
                losses.append(np.mean([loss_of(policy, batch).item() for batch in held_out]))
            print(f"after {epoch} epochs, the held-out loss is {losses[-1]:.5f}")
            for batch in rio.Loader(train):
                optimizer.zero_grad()
                loss_of(policy, batch).backward()
                optimizer.step()
    return losses[0], losses[-1]


def make_up_dataset(directory, camera, side, episodes=40):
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
            writer.write({f"steps/observation/{camera}": frames, "steps/action": np.float32(-places).ravel()})

    def named(**features):
        return {"featuresDict": {"features": features}}

    image = {"image": {"shape": {"dimensions": [side, side, 3]}, "dtype": "uint8"}}
    action = {"tensor": {"shape": {"dimensions": [2]}, "dtype": "float32"}}
    steps = {"sequence": {"feature": named(observation=named(**{camera: image}), action=action), "length": -1}}
    info = {"name": directory.name, "splits": [{"name": "train", "shardLengths": [episodes]}]}
    (directory / "features.json").write_text(json.dumps(named(steps=steps)))
    (directory / "dataset_info.json").write_text(json.dumps(info))


if __name__ == "__main__":
    main()
