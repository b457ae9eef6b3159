"""Train a small image classifier on JPEGs in a bucket. It makes its own data: stripes at four angles.

By default the bucket is in memory. For an S3 server on this machine, with a bucket named `demo`:

    AWS_EC2_METADATA_DISABLED=true python examples/image_classification.py --url s3://demo/stripes \\
        --storage-options '{"endpoint_url": "http://127.0.0.1:9000", "key": "testing", "secret": "testing"}'
"""

import argparse
import io
import json
import tempfile

import fsspec
import numpy as np
import torch
from PIL import Image
from torch import nn

import torchrec_io as rio

CLASSES, SIDE = 4, 32


def jpeg(label, rng):
    y, x = np.indices(rng.integers(48, 64, 2))
    angle = np.pi * label / CLASSES
    stripes = np.sin((x * np.cos(angle) + y * np.sin(angle)) * 0.6 + rng.uniform(0, 7))
    pixels = 128 + stripes[..., None] * rng.uniform(50, 90, 3) + rng.normal(0, 10, (*x.shape, 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(out := io.BytesIO(), "JPEG")
    return out.getvalue()


def publish(url, options, count):
    """Write shards and their index locally, and upload the folder."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for split, size in {"train": count, "test": count // 4}.items():
            with rio.TFRecordWriter(f"{folder}/{split}", shards=4) as writer:
                for label in rng.integers(0, CLASSES, size).tolist():
                    writer.write({"image": jpeg(label, rng), "label": label})
        rio.TFRecordDataset(folder).save_index()
        store, path = fsspec.core.url_to_fs(url, **options)
        store.put(f"{folder}/", path, recursive=True)


def as_input(batch):
    return batch["image"].permute(0, 3, 1, 2) / 64 - 2


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="memory://stripes", help="the folder that the data is put in")
    parser.add_argument("--storage-options", type=json.loads, default={})
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args(arguments)
    publish(args.url, args.storage_options, args.images)

    features = {
        "image": rio.Feature("uint8", (SIDE, SIDE, 3), encoding="image", resize=True),
        "label": rio.Feature("int64"),
    }
    train = rio.TFRecordDataset(f"{args.url}/train@4", features, storage_options=args.storage_options)
    test = rio.TFRecordDataset(f"{args.url}/test@4", features, storage_options=args.storage_options)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = nn.Conv2d(3, 16, 5, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, CLASSES)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    loader = rio.Loader(train.shuffle().batch(16), device=device)
    for epoch in range(args.epochs):  # Only the first fetches anything.
        for batch in loader:
            loss = nn.functional.cross_entropy(model(as_input(batch)), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    with torch.no_grad():
        batches = rio.Loader(test.batch(64), device=device)
        right = sum((model(as_input(batch)).argmax(1) == batch["label"]).sum().item() for batch in batches)
    print(f"test accuracy {right / test.num_records:.1%}")
    return right / test.num_records


if __name__ == "__main__":
    main()
