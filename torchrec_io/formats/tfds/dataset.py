"""The dataset over a TensorFlow Datasets directory."""

from ...dataset.base import Dataset
from ...sources.base import Source
from ..options import options_of
from .source import TFDSSource


class TFDSDataset(Dataset):
    """Each record of a split that TFDS has built in TFRecord or ArrayRecord, RLDS too, typed by its `features.json`.

    Records are flat dicts, with nested names joined by `/`. A shard is not opened until it is reached.

    Args:
        directory: the path or URL of one version, which holds `dataset_info.json`.
        split: a name, a slice such as `"train[:10%]"`, `"train[100:]"` or `"train[:2shard]"`, several joined by `+`,
            or `"all"`.
        features: None for all, a list of names, or a dict of `Feature`s to read some in another way (to resize an
            image, for example), in which the entry `...: ...` keeps the rest.
        decode_images: give images and video frames as arrays, `[height, width, channels]`, instead of bytes.
        skip_damaged: leave out up to this many damaged or missing records, with a warning, instead of raising. The
            split's shards are then all scanned first. A slice keeps the bounds that it has without damage. Only for
            TFRecord shards.
        index: the path or URL that was given to `save_index`, if the index is not beside the data.
        storage_options: for fsspec, if `directory` is a URL.

    >>> import json, pathlib, shutil
    >>> _ = shutil.copy("train.tfrecord", "toy-train.tfrecord-00000-of-00001")  # TFDS writes these three files.
    >>> info = {"name": "toy", "splits": [{"name": "train", "shardLengths": ["6"]}]}
    >>> label = {"pythonClassName": "ClassLabel", "classLabel": {"numClasses": "6"}}
    >>> features = {"pythonClassName": "FeaturesDict", "featuresDict": {"features": {"label": label}}}
    >>> _ = pathlib.Path("dataset_info.json").write_text(json.dumps(info))
    >>> _ = pathlib.Path("features.json").write_text(json.dumps(features))
    >>> next(iter(rio.TFDSDataset(".", "train[50%:]").batch(3)))
    {'label': tensor([3, 4, 5])}
    """

    @options_of(TFDSSource.open)
    def __init__(self, source: Source) -> None:
        super().__init__(source)
