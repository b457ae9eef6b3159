"""Our contenders. All check CRCs."""

from __future__ import annotations

from torch.utils.data import DataLoader

from torchrec_io import Feature, TFDSDataset

from ..job import Job
from .workloads import PHOTO_BATCH, RESIZED, ROBOTS, tally_photos, tally_windows


def windows(name: str, folder: str, shuffled: bool = True, workers: int = 0, cache: str | None = None) -> Job:
    """With `cache`, a folder, the first pass writes the decoded episodes there and all passes read them."""
    episodes = TFDSDataset(folder, decode_images=True)
    ds = (episodes.cache(cache) if cache else episodes).windows(ROBOTS[name].window)
    loader = DataLoader((ds.shuffle() if shuffled else ds).batch(ROBOTS[name].batch), None, num_workers=workers)
    return Job(lambda: loader, tally_windows(name))


def photos(folder: str, workers: int = 0) -> Job:
    image = Feature("uint8", (RESIZED, RESIZED, 3), encoding="image", resize=True)
    ds = TFDSDataset(folder, features={"image": image, ...: ...})
    loader = DataLoader(ds.shuffle().batch(PHOTO_BATCH), None, num_workers=workers)
    return Job(lambda: loader, tally_photos)
