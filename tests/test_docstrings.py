"""Every public class, function and method has a docstring, and an example that runs."""

import doctest
import inspect

import numpy as np
import pytest
import torch

import torchrec_io as rio


def public():
    modules = [rio.convert, rio.explore, rio.huggingface, rio.lightning, rio.mindrecord, rio.transforms]
    found = {name: getattr(rio, name) for name in [*rio.__all__, "zip"]}
    found.update({name: getattr(rio.formats, name) for name in ("FileScan", "FileSource", "find_files")})
    found.update({name: getattr(module, name) for module in modules for name in module.__all__})
    return found


def methods():
    classes = {name: kind for name, kind in public().items() if inspect.isclass(kind) and name != "FileSource"}
    members = {f"{name}.{own}": member for name, kind in classes.items() for own, member in vars(kind).items()}
    return {
        name: one
        for name, one in members.items()
        if "._" not in name and (inspect.isfunction(one) or isinstance(one, property))
    }


@pytest.mark.parametrize("name", {**public(), **methods()})
def test_it_has_a_docstring_whose_example_runs(name, tmp_path, monkeypatch):
    """Examples start in a folder with `train.tfrecord`, which `ds` reads: six records of `ids` and `label`."""
    monkeypatch.chdir(tmp_path)
    with rio.TFRecordWriter("train.tfrecord") as writer:
        writer.write_batch({"ids": [np.arange(1, 2 + i % 3) for i in range(6)], "label": np.arange(6)})
    names = {"rio": rio, "np": np, "torch": torch, "ds": rio.TFRecordDataset("train.tfrecord")}
    text = {**public(), **methods()}[name].__doc__
    assert text or name.startswith("DataModule.")  # Those are Lightning's hooks.
    text = text or ""
    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    assert "+SKIP" not in text
    assert example.examples or name not in public()
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(example).failed == 0


@pytest.mark.parametrize("name", {**public(), **methods()})
def test_its_signature_spells_out_its_options(name):
    found = {**public(), **methods()}[name]
    found = found.__init__ if inspect.isclass(found) else found
    parameters = inspect.signature(found).parameters.values() if inspect.isfunction(found) else ()
    assert [one.name for one in parameters if one.kind is one.VAR_KEYWORD and one.annotation == "Any"] == []
