"""Train a small detector on records of TensorFlow's Object Detection API. It makes its own: coloured squares.

Batches are `(images, targets)`, as torchvision's detectors take them: a list of images of any size, and for each a
dict of `boxes` and `labels`.
"""

import io
import tempfile

import numpy as np
import torch
from PIL import Image
from torch import nn

import torchrec_io as rio
from torchrec_io.transforms import Resize

CORNERS = [f"image/object/bbox/{name}" for name in ("xmin", "ymin", "xmax", "ymax")]
IMAGE, LABELS = "image/encoded", "image/object/class/label"
FEATURES = {
    IMAGE: rio.Feature(bytes),
    LABELS: rio.Feature("int64", (None,)),
    **dict.fromkeys(CORNERS, rio.Feature("float32", (None,))),
}
STRIDE = 4


def write_squares(path, count):
    """An image has up to three, and some have none. Corners are stored as fractions of its size."""
    rng = np.random.default_rng(count)
    with rio.TFRecordWriter(path) as writer:
        for _ in range(count):
            width, height = rng.integers(64, 96, 2)
            pixels, labels = np.zeros((height, width, 3), np.uint8), rng.permutation(3)[: rng.integers(4)] + 1
            corners = rng.integers(0, (width - 20, height - 20), (len(labels), 2))
            for label, (x, y) in zip(labels, corners):
                pixels[y : y + 20, x : x + 20, label - 1] = 255
            boxes = (np.hstack([corners, corners + 20]) / (width, height, width, height)).astype(np.float32)
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
            writer.write({IMAGE: file.getvalue(), LABELS: labels, **dict(zip(CORNERS, boxes.T))})
    return path


def with_target(record, rng):
    """An augmentation that moves the image has to move the boxes too, so it is a map of our own."""
    image, boxes = torch.from_numpy(record[IMAGE]).permute(2, 0, 1), np.stack([record[name] for name in CORNERS], 1)
    if rng.random() < 0.5:
        image, boxes[:, [0, 2]] = image.flip(2), 1 - boxes[:, [2, 0]]
    boxes = torch.from_numpy(boxes) * torch.tensor([image.shape[2], image.shape[1]] * 2)
    return image / 255, {"boxes": boxes, "labels": torch.from_numpy(record[LABELS])}


def as_lists(pairs):
    return tuple(map(list, zip(*pairs)))


def loss_of(model, image, target):
    """For each class and each cell of a grid, the model tells whether the cell's centre is in a box."""
    scores = model(image)
    y, x = ((torch.arange(size) + 0.5) * STRIDE for size in scores.shape[1:])
    wanted = torch.zeros_like(scores)
    for (left, top, right, bottom), label in zip(target["boxes"], target["labels"]):
        wanted[label - 1] += ((top <= y) & (y < bottom))[:, None] & (left <= x) & (x < right)
    return nn.functional.binary_cross_entropy_with_logits(scores, wanted.clamp(max=1))


def detect(model, image):
    """For each class that is found, the box round its cells."""
    cells = {label: (scores > 0).nonzero().flip(1) for label, scores in enumerate(model(image), 1)}
    return {label: STRIDE * torch.cat([at.amin(0), at.amax(0) + 1]) for label, at in cells.items() if len(at)}


def overlap(a, b):
    """Intersection over union."""
    shared = (torch.minimum(a[2:], b[2:]) - torch.maximum(a[:2], b[:2])).clamp(min=0).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def main():
    torch.manual_seed(0)
    model = nn.Conv2d(3, 3, STRIDE, stride=STRIDE)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    with tempfile.TemporaryDirectory() as folder:
        train, test = (
            rio.TFRecordDataset(write_squares(f"{folder}/{name}", count), FEATURES)
            .map(Resize(IMAGE, 48))
            .map(with_target, rng=True)
            for name, count in {"train": 160, "test": 40}.items()
        )
        loader = rio.Loader(train.shuffle().batch(8, collate_fn=as_lists))
        for epoch in range(3):
            for images, targets in loader:
                loss = sum(loss_of(model, image, target) for image, target in zip(images, targets)) / len(images)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"epoch {epoch}: loss {loss.item():.3f}")

        hits = []
        for image, target in test:
            found = detect(model, image)
            for box, label in zip(target["boxes"], target["labels"].tolist()):
                hits.append(label in found and bool(overlap(box, found[label]) > 0.5))
    print(f"found {sum(hits)} of {len(hits)} squares")
    return sum(hits) / len(hits)


if __name__ == "__main__":
    main()
