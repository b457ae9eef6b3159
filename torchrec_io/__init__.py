"""Feed PyTorch from TFRecord, MindRecord and text files, without TensorFlow or MindSpore."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if sys.platform == "win32":
    raise ImportError("torchrec_io needs Linux or macOS; on Windows, run it under WSL 2")

# Names load on first use, so that the command line starts without torch.
_HOMES = {
    "ArrayRecordDataset": "formats.arrayrecord.dataset",
    "CorruptRecordError": "errors",
    "CsvDataset": "formats.text.dataset",
    "Dataset": "dataset",
    "Feature": "features",
    "IndexedDataset": "dataset",
    "LibSVMDataset": "formats.text.dataset",
    "Loader": "loader",
    "MindRecordDataset": "formats.mindrecord.dataset",
    "PadCollate": "collate",
    "RecordError": "errors",
    "SchemaError": "errors",
    "SequenceRecordDataset": "formats.kaldi.dataset",
    "TFDSDataset": "formats.tfds.dataset",
    "TFRecordDataset": "formats.tfrecord.dataset",
    "TFRecordWriter": "formats.tfrecord.writer",
    "TextLineDataset": "formats.text.dataset",
    "Vocabulary": "formats.text.vocabulary",
    "concat": "dataset",
    "create_sequence_records": "formats.kaldi.opennmt",
    "mix": "dataset",
    "pad_collate": "collate",
    "write_sequence_record": "formats.kaldi.opennmt",
    "zip": "dataset",
}
_MODULES = ("collate", "convert", "explore", "formats", "huggingface", "lightning", "mindrecord", "transforms")

__all__ = [name for name in _HOMES if name != "zip"]  # A star import must not hide the builtin.

if TYPE_CHECKING:
    from . import convert as convert
    from . import explore as explore
    from . import huggingface as huggingface
    from . import lightning as lightning
    from . import mindrecord as mindrecord
    from . import transforms as transforms
    from .collate import PadCollate as PadCollate
    from .collate import pad_collate as pad_collate
    from .dataset.base import Dataset as Dataset
    from .dataset.combine import concat as concat
    from .dataset.combine import mix as mix
    from .dataset.combine import zip as zip
    from .dataset.indexed import IndexedDataset as IndexedDataset
    from .errors import CorruptRecordError as CorruptRecordError
    from .errors import RecordError as RecordError
    from .errors import SchemaError as SchemaError
    from .features import Feature as Feature
    from .formats.arrayrecord.dataset import ArrayRecordDataset as ArrayRecordDataset
    from .formats.kaldi.dataset import SequenceRecordDataset as SequenceRecordDataset
    from .formats.kaldi.opennmt import create_sequence_records as create_sequence_records
    from .formats.kaldi.opennmt import write_sequence_record as write_sequence_record
    from .formats.mindrecord.dataset import MindRecordDataset as MindRecordDataset
    from .formats.text.dataset import CsvDataset as CsvDataset
    from .formats.text.dataset import LibSVMDataset as LibSVMDataset
    from .formats.text.dataset import TextLineDataset as TextLineDataset
    from .formats.text.vocabulary import Vocabulary as Vocabulary
    from .formats.tfds.dataset import TFDSDataset as TFDSDataset
    from .formats.tfrecord.dataset import TFRecordDataset as TFRecordDataset
    from .formats.tfrecord.writer import TFRecordWriter as TFRecordWriter
    from .loader import Loader as Loader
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
