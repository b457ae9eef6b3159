"""The commands recognise ArrayRecord files, and TFDS directories of them."""

import pytest
from made_up import named, tensor, write_array_records, write_directory
from support import all_ids, example, ints, strings

import torchrec_io as rio


@pytest.mark.slow
def test_files_of_any_name_are_read_and_converted(run):
    write_array_records("data", [example(id=ints(i)) for i in range(5)])
    (facts,) = run("inspect", "data", "--json").lines
    assert (facts["format"], facts["records"], list(facts["features"])) == ("arrayrecord", 5, ["id"])
    assert run("count", ".").stdout == "5\n" and "5 records" in run("index", "data", "--save").stdout
    assert run("head", "-n", 2, "data").lines == [{"id": 0}, {"id": 1}]
    assert list(run("head", "--raw", "data").lines[0]) == ["record"]
    run("convert", "data", "out.tfrecord")
    assert all_ids(rio.TFRecordDataset("out.tfrecord")) == list(range(5))


def test_payloads_that_are_not_examples(run):
    write_array_records("data", [b"one", b"two"])
    assert run("head", "data").lines == [{"record": "one"}, {"record": "two"}]
    assert run("inspect", "data", "--json", "--stats").lines[0]["raw"]
    assert "2 intact records" in run("verify", "data").stdout


def test_verify_lists_each_damaged_group_and_goes_on(run, tmp_path):
    payloads = [example(word=strings(b"word %03d" % i)) for i in range(50)]
    path = write_array_records(tmp_path / "a.array_record", payloads, "group_size:20,uncompressed")
    cut = tmp_path / "b.array_record"
    cut.write_bytes(path.read_bytes()[:500])
    path.write_bytes(path.read_bytes().replace(b"word 003", b"Word 003").replace(b"word 047", b"Word 047"))
    (found,) = run("verify", path, cut, "--json", code=1).lines
    assert found["intact_records"] == 20 and [fault["record"] for fault in found["damage"]] == [0, 40, None]


def test_a_tfds_directory(run):
    write_directory("made", named({"id": tensor("int64")}), [[example(id=ints(7))]], fileFormat="array_record")
    assert run("head", "made").lines == [{"id": 7}]
    assert "No damage; 1 intact record in 1 tfds file" in run("verify", "made").stdout
    assert "1 record" in run("index", "made", "--save").stdout
