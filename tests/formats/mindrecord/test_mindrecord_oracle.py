"""MindSpore reads what we write, and we read what it writes. One run of MindSpore serves all the cases."""

import inspect
import json
import shutil

import mindrecord_support
import pytest
from mindrecord_support import plain, random_case, read, rows, small_writer, write

from torchrec_io import MindRecordDataset
from torchrec_io.formats.mindrecord.source import MindRecordSource
from torchrec_io.mindrecord import FileWriter

SEEDS = range(10)

SCRIPT = """
import json, sys
import mindspore.dataset
from mindspore.mindrecord import MindPage

folder, seeds, special = sys.argv[1], json.loads(sys.argv[2]), json.loads(sys.argv[3])
found = {}
for seed in seeds:
    schema, calls = random_case(seed)
    shards = seed % 3 + 1
    ours, theirs = (f"{folder}/{side}{seed}_{'0' * (shards > 1)}" for side in ("ours", "theirs"))
    dataset = mindspore.dataset.MindDataset(ours, shuffle=False, num_parallel_workers=1)
    records = list(dataset.create_dict_iterator(num_epochs=1, output_numpy=True))
    for record in records:
        record.update({name: record[name].tobytes() for name in schema if schema[name]["type"] == "bytes"})
    page = MindPage(ours)
    page.category_field = "key"
    found[seed] = {
        "FileReader": read(ours),
        "MindDataset": plain(records),
        "MindPage": plain(page.read_at_page_by_name("100", 0, 5)),
        "index": read(ours, columns=["key"]),
    }
    writer = small_writer(f"{folder}/theirs{seed}_", shards, schema)
    writer.write_raw_data(calls[0])
    writer.write_raw_data(calls[1])
    writer.commit()
    for path, data in [(theirs, calls[2]), (ours, calls[0])]:
        writer = FileWriter.open_for_append(path)
        writer.write_raw_data(data)
        writer.commit()
    found[seed].update(theirs=read(theirs), appended=read(ours))
for name in special:
    found[name] = read(f"{folder}/{name}")
numbers = mindspore.dataset.MindDataset(f"{folder}/number", shuffle=False, num_parallel_workers=1)
found["numbers"] = plain(numbers.create_dict_iterator(num_epochs=1, output_numpy=True))
json.dump(found, open(f"{folder}/found.json", "w"))
"""

SPECIAL = {
    "no_rows": ({"a": {"type": "int32"}}, []),
    "only_blobs": ({"id": {"type": "bytes"}}, [{"id": b""}, {"id": b"a"}]),
    "no_blobs": ({"a": {"type": "string"}}, [{"a": "ends in ENCRYPT"}]),
    "number": ({"a": {"type": "number"}, "b": {"type": "number"}}, [{"a": 1, "b": 2}, {"a": 2, "b": 0.5}]),
    "not_finite": ({"a": {"type": "float64"}, "b": {"type": "int32"}}, [{"a": -0.5, "b": 1}, {"a": 1e999, "b": 2}]),
    "grown_header": (mindrecord_support.SCHEMA, [row | {"data": bytes(20000)} for row in rows(120)]),
}


@pytest.fixture(scope="module")
def exchange(oracle, tmp_path_factory):
    folder, written = tmp_path_factory.mktemp("exchange"), {}
    for seed in SEEDS:
        schema, calls = random_case(seed)
        with small_writer(folder / f"ours{seed}_", seed % 3 + 1, schema) as writer:
            writer.write_raw_data(calls[0])
            writer.write_raw_data(calls[1])
        with FileWriter.open_for_append(writer.paths[-1]) as writer:
            writer.write_raw_data(calls[2])
        written[seed] = read(writer.paths[0])
    for name, (schema, data) in SPECIAL.items():
        write(folder / name, data, 1, schema)
    support = inspect.getsource(mindrecord_support).replace("torchrec_io.mindrecord", "mindspore.mindrecord")
    oracle("mindspore", support + SCRIPT, folder, list(SEEDS), json.dumps(list(SPECIAL)))
    yield folder, written, json.loads((folder / "found.json").read_text())
    shutil.rmtree(folder)


def by_key(records):
    return sorted(records, key=lambda row: row["key"])


@pytest.mark.parametrize("seed", SEEDS)
def test_mindspore_reads_ours(seed, exchange):
    written, found = exchange[1][seed], exchange[2][str(seed)]
    assert by_key(written) == plain(row for call in random_case(seed)[1] for row in call)
    assert found["FileReader"] == found["MindDataset"] == written
    assert found["MindPage"] == [by_key(written)[100]]
    assert found["index"] == [{"key": row["key"]} for row in written]


@pytest.mark.parametrize("seed", SEEDS)
def test_we_read_what_mindspore_writes_and_appends(seed, exchange):
    folder, written, found = exchange
    theirs, ours = (f"{folder}/{side}{seed}_{'0' * (seed % 3 > 0)}" for side in ("theirs", "ours"))
    assert read(theirs) == plain(MindRecordDataset(theirs)) == found[str(seed)]["theirs"]
    assert by_key(read(theirs)) == by_key(written[seed])
    assert read(ours) == found[str(seed)]["appended"]
    assert by_key(read(ours)) == by_key(written[seed] + by_key(written[seed])[:70])


def test_the_random_sets_have_many_pages(exchange):
    headers = [MindRecordSource.open([path]).shards[0].header for path in exchange[0].glob("ours*[0-9_]")]
    assert sum(len({group.raw_page for group in header.groups}) > 1 for header in headers) > 3


@pytest.mark.parametrize("name", SPECIAL)
def test_awkward_sets(name, exchange):
    assert exchange[2][name] == plain(SPECIAL[name][1]) == read(exchange[0] / name)
    assert exchange[2]["numbers"] == SPECIAL["number"][1]
