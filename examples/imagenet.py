"""Train a classifier on ImageNet's TFRecord files, and evaluate it on each validation image exactly once.

    python examples/imagenet.py --train 'data/train-*' --validation 'data/validation-*' --size 224 --classes 1001
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/imagenet.py

Without files it makes its own: stripes in four colours. The model is small, so put your own in its place.
"""

import argparse
import io
import os
import tempfile

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn

import torchrec_io as rio
from torchrec_io.transforms import CenterCrop, RandomResizedCrop

NAMES = {"image/encoded": "image", "image/class/label": "label"}
FEATURES = {"image/encoded": rio.Feature(bytes), "image/class/label": rio.Feature("int64")}
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def write_stripes(path, count):
    rng, colours = np.random.default_rng(count), np.array([(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1)])
    with rio.TFRecordWriter(path) as writer:
        for label in rng.integers(0, 4, count).tolist():
            y, x = np.indices(rng.integers(48, 80, 2))
            pixels = (160 + 90 * np.sin(x * rng.random() + y * rng.random()))[..., None] * colours[label]
            Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
            writer.write({"image/encoded": file.getvalue(), "image/class/label": label})
    return path


def as_input(images):
    """Pixels travel to the device as uint8, and become floats there."""
    mean, std = (torch.tensor(values, device=images.device) for values in (MEAN, STD))
    return ((images - mean) / std).permute(0, 3, 1, 2)


@torch.no_grad()
def evaluate(model, loader, device):
    """The right answers and the images, over all ranks. Rows that only keep the ranks in step are masked."""
    totals = torch.zeros(2, dtype=torch.int64, device=device)
    for batch in loader:
        is_right = model(as_input(batch["image"])).argmax(1) == batch["label"]
        totals += torch.stack([(is_right & batch["row_mask"]).sum(), batch["row_mask"].sum()])
    if dist.is_initialized():
        dist.all_reduce(totals)
    return totals.tolist()


def run(args, device):
    train = rio.TFRecordDataset(args.train, FEATURES).rename(NAMES)
    train = train.map(RandomResizedCrop("image", args.size, flip=True)).shuffle().batch(args.batch, drop_last=True)
    validation = rio.TFRecordDataset(args.validation, FEATURES).rename(NAMES)
    validation = validation.map(CenterCrop("image", args.size, resize=args.size * 8 // 7))
    validation = validation.shard(tail="mask").batch(args.batch)

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 5, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(16, args.classes)).to(device)
    trained = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    train_loader, validation_loader = rio.Loader(train, device=device), rio.Loader(validation, device=device)
    for epoch in range(args.epochs):
        model.train()
        for batch in train_loader:
            loss = nn.functional.cross_entropy(trained(as_input(batch["image"])), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        right, images = evaluate(model.eval(), validation_loader, device)
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(f"epoch {epoch}: {right} of {images} validation images are right")
    return right, images


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train")
    parser.add_argument("--validation")
    for name, default in {"--size": 28, "--classes": 4, "--batch": 16, "--epochs": 3}.items():
        parser.add_argument(name, type=int, default=default)
    args = parser.parse_args(arguments)
    if bool(args.train) != bool(args.validation):
        parser.error("give both --train and --validation, or neither")

    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    if "RANK" in os.environ:
        if device != "cpu":
            torch.cuda.set_device(device)
        dist.init_process_group("gloo" if device == "cpu" else "nccl")
    with tempfile.TemporaryDirectory() as folder:  # Each rank writes a copy of the same data.
        args.train = args.train or write_stripes(f"{folder}/train", 256)
        args.validation = args.validation or write_stripes(f"{folder}/validation", 101)
        result = run(args, device)
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


if __name__ == "__main__":
    main()
