"""Public files, against what TensorFlow reads from them."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
from support import plain, real_files

import torchrec_io as rio

CASES = sorted(
    p.parent.name for p in Path(os.environ.get("TORCHREC_IO_TEST_DATA", "-")).glob("tfrecord/*/expected.json")
)


def leaves(value):
    if isinstance(value, list):
        return [leaf for part in value for leaf in leaves(part)]
    return [value] if isinstance(value, bytes) else list(np.ravel(value))


def digest(values):
    stored = (value if isinstance(value, bytes) else value.tobytes() for value in values)
    return hashlib.sha256(b"".join(stored)).hexdigest()


@pytest.mark.parametrize("case", CASES or ["none"])
def test_case(shared, case):
    folder = real_files(shared / "tfrecord" / case)
    expected = json.loads((shared / "tfrecord" / case / "expected.json").read_text())
    payloads = [record["record"] for record in rio.TFRecordDataset(folder, raw=True)]
    assert len(payloads) == expected["records"]
    assert expected["payload_sha256"] == digest(payloads)
    ds = rio.TFRecordDataset(folder)
    if expected["message"].startswith("other"):
        with pytest.raises(rio.SchemaError, match=r"record 0.*not an Example.*raw=True"):
            list(ds)
        return
    records = list(ds)
    assert sorted(ds.features) == sorted(expected["features"])
    for name, wanted in expected["features"].items():
        values = [leaf for record in records if record.get(f"{name}_present", True) for leaf in leaves(record[name])]
        assert (len(values), digest(values)) == (wanted["values"], wanted["sha256"]), name
    batches = list(ds.batch(16))
    assert {tuple(batch) for batch in batches} == {tuple(batches[0])}
    for batch, start in zip(batches[:3], range(0, len(records), 16)):
        assert repr(plain(batch)) == repr(plain(rio.PadCollate(features=ds.features)(records[start : start + 16])))
    assert repr(plain(list(rio.TFRecordDataset(folder, ds.features).head(50)))) == repr(plain(records[:50]))


def test_raw_arrays(shared):
    features = {"subreads/encoded": rio.Feature("float32", "subreads/shape", encoding="raw")}
    folder = shared / "tfrecord" / "raw_arrays_deepconsensus"
    stored = rio.TFRecordDataset(folder).head(2)
    batch = next(iter(rio.TFRecordDataset(folder, features).batch(2)))
    assert batch["subreads/encoded_shape"].tolist() == [record["subreads/shape"].tolist() for record in stored]
    assert batch["subreads/encoded"].numpy().tobytes() == b"".join(record["subreads/encoded"] for record in stored)
