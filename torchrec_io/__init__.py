"""Feed PyTorch from TFRecord, MindRecord and text files, without TensorFlow or MindSpore."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that the command line starts without torch.
_HOMES = {
    "CorruptRecordError": "errors",
    "CsvDataset": "datasets.text",
    "Dataset": "datasets.base",
    "Feature": "features",
    "LibSVMDataset": "datasets.text",
    "Loader": "loader",
    "MindRecordDataset": "datasets.mindrecord",
    "PadCollate": "collate",
    "RecordError": "errors",
    "SchemaError": "errors",
    "SequenceRecordDataset": "datasets.opennmt",
    "TFDSDataset": "datasets.tfds",
    "TFRecordDataset": "datasets.tfrecord",
    "TFRecordWriter": "tfrecord.writer",
    "TextLineDataset": "datasets.text",
    "Vocabulary": "text.vocabulary",
    "concat": "datasets.combine",
    "create_sequence_records": "tfrecord.opennmt",
    "mix": "datasets.combine",
    "pad_collate": "collate",
    "write_sequence_record": "tfrecord.opennmt",
    "zip": "datasets.combine",
}
_MODULES = ("collate", "convert", "explore", "lightning", "mindrecord")

__all__ = [name for name in _HOMES if name != "zip"]  # A star import must not hide the builtin.

if TYPE_CHECKING:
    from .collate import PadCollate as PadCollate
    from .collate import pad_collate as pad_collate
    from .datasets.base import Dataset as Dataset
    from .datasets.combine import concat as concat
    from .datasets.combine import mix as mix
    from .datasets.combine import zip as zip
    from .datasets.mindrecord import MindRecordDataset as MindRecordDataset
    from .datasets.opennmt import SequenceRecordDataset as SequenceRecordDataset
    from .datasets.text import CsvDataset as CsvDataset
    from .datasets.text import LibSVMDataset as LibSVMDataset
    from .datasets.text import TextLineDataset as TextLineDataset
    from .datasets.tfds import TFDSDataset as TFDSDataset
    from .datasets.tfrecord import TFRecordDataset as TFRecordDataset
    from .errors import CorruptRecordError as CorruptRecordError
    from .errors import RecordError as RecordError
    from .errors import SchemaError as SchemaError
    from .features import Feature as Feature
    from .loader import Loader as Loader
    from .text.vocabulary import Vocabulary as Vocabulary
    from .tfrecord.opennmt import create_sequence_records as create_sequence_records
    from .tfrecord.opennmt import write_sequence_record as write_sequence_record
    from .tfrecord.writer import TFRecordWriter as TFRecordWriter
else:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f".{name}", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__() -> list[str]:
        return [*_HOMES, *_MODULES, "__version__"]
