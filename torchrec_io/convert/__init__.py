"""Converters into TFRecord and MindRecord files."""

from .caching import cached as cached
from .cifar import cifar10, cifar100
from .idx import mnist
from .images import image_folder
from .kaldi import ark_to_records
from .records import Converted, to_mindrecord, to_tfrecord

__all__ = [
    "Converted",
    "ark_to_records",
    "cifar10",
    "cifar100",
    "image_folder",
    "mnist",
    "to_mindrecord",
    "to_tfrecord",
]
