"""A dataset takes the options of its source's `open`."""

import inspect

import pytest

import torchrec_io as rio


def test_the_signature_spells_them_out():
    assert list(inspect.signature(rio.MindRecordDataset).parameters) == [
        "files",
        "features",
        "skip_damaged",
        "index",
        "storage_options",
    ]


def test_a_mistyped_option_names_the_dataset_and_its_options():
    with pytest.raises(TypeError, match=r"TFRecordDataset\(\): .*'skip'; it takes files, features, raw, skip_damaged"):
        rio.TFRecordDataset("data", skip=1)
