import gzip
import shutil
import struct
import sys
from pathlib import Path

import kaldi_native_io as kaldi
import numpy as np
import pytest
import torch
from support import example, floats, ints, plain, write_payloads

import torchrec_io as rio
from torchrec_io.convert import ark_to_records

ARK = "a  [\n  1 2\n  3 4 ]\nb [ 5 6 ]\nc [ ]\n"
MATRICES = {"a": [[1, 2], [3, 4]], "b": [[5, 6]], "c": []}


def read(path):
    return {record["id"]: record["tensor"] for record in rio.SequenceRecordDataset(path, with_ids=True)}


@pytest.fixture
def convert(tmp_path):
    def run(ark, txt=None, **options):
        for name, content in {"in.ark": ark, "in.text": txt or ""}.items():
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return ark_to_records(tmp_path / "in.ark", tmp_path / "out", txt and tmp_path / "in.text", **options)

    return run


@pytest.mark.parametrize("depth", [1, 2, 40])
@pytest.mark.parametrize("compression", [None, "GZIP"])
def test_vectors_batch_with_one_length(tmp_path, depth, compression):
    vectors = [np.random.default_rng(steps).random((steps, depth)) for steps in (3, 6, 1)]
    path = rio.create_sequence_records(iter(vectors), tmp_path / "a", compression)
    assert path == str(tmp_path / "a") + ".gz" * bool(compression)
    ds = rio.SequenceRecordDataset(path)
    for batch in (next(iter(ds.batch(3))), rio.PadCollate(ds.features)(list(ds))):
        assert list(batch) == ["tensor", "length"] and batch["length"].tolist() == [3, 6, 1]
        wanted = torch.nn.utils.rnn.pad_sequence([torch.tensor(v).float() for v in vectors], batch_first=True)
        assert torch.equal(batch["tensor"], wanted)
    assert next(iter(ds.batch(3, pad_to=4, truncate=True)))["tensor_length"].tolist() == [3, 4, 1]
    assert [record["length"] for record in ds.filter_length("tensor", max=3)] == [3, 1]


def test_the_depth_is_found_after_an_empty_record_in_both_generations(tmp_path):
    with rio.TFRecordWriter(tmp_path / "new") as writer:
        for vector in ([], torch.tensor([[1, 3], [2, 4]]).T):
            rio.write_sequence_record(vector, writer)
    old = [example(shape=ints(0, 0), values=floats()), example(shape=ints(2, 2), values=floats(1, 2, 3, 4))]
    for path in (tmp_path / "new", write_payloads(tmp_path / "old", old)):
        batch = next(iter(rio.SequenceRecordDataset(path).batch(2)))
        assert plain(batch) == {"tensor": [[[0, 0], [0, 0]], [[1, 2], [3, 4]]], "length": [0, 2]}
    with pytest.raises(rio.SchemaError, match="mix"):
        list(rio.SequenceRecordDataset(tmp_path))


@pytest.mark.parametrize(
    ("payloads", "cause"),
    [
        ([example(shape=ints(1, n), values=floats(*range(n))) for n in (2, 4)], r"record 1.*\[1, 4\].*depth is 2"),
        ([example(shape=ints(2, 2), values=floats(1, 2, 3))], "record 0.*3 values"),
        ([example(values=[floats(1, 2), floats(3)])], "steps of 1 to 2"),
        ([example(value=[floats(1)])], "'values'.*'value'"),
    ],
)
def test_records_of_no_one_depth_raise(tmp_path, payloads, cause):
    with pytest.raises(rio.SchemaError, match=cause):
        list(rio.SequenceRecordDataset(write_payloads(tmp_path / "a", payloads)))


@pytest.mark.parametrize("vector", [[1, 2], [[1, 2, 3]], [[1e300, 0]], [[2**24 + 1, 0]], [["a", "b"]]])
def test_a_bad_vector_leaves_no_file(tmp_path, vector):
    with pytest.raises(rio.SchemaError, match="record 1"):
        rio.create_sequence_records([[[1, 2]], vector], tmp_path / "a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["feats", "feats_ascii", "feats_compressed", "ali", "ali_ascii"])
def test_real_archives_convert(shared, tmp_path, name):
    path = shared / "other" / f"{name}.ark"
    reader = kaldi.SequentialInt32VectorReader if "ali" in name else kaldi.SequentialFloatMatrixReader
    wanted = {key: np.array(value).reshape(len(value), -1).tolist() for key, value in reader(f"ark:{path}")}
    found = plain(read(ark_to_records(path, tmp_path / "out").records))
    assert found == wanted and list(found) == list(wanted)


@pytest.mark.parametrize("form", ["ark", "ark,t", "double", "kSpeechFeature", "kTwoByteAuto", "kOneByteAuto"])
def test_archives_that_kaldi_wrote(tmp_path, form):
    path, rng = tmp_path / "in.ark", np.random.default_rng(0)
    method = [getattr(kaldi.CompressionMethod, form)] if form.startswith("k") else []
    kind = kaldi.CompressedMatrixWriter if method else kaldi.DoubleMatrixWriter if form == "double" else None
    with (kind or kaldi.FloatMatrixWriter)(f"{'ark' if kind else form}:{path}") as writer:
        for key, shape in {"long": (20, 3), "empty": (0, 0), "short": (1, 3)}.items():
            writer.write(key, rng.normal(size=shape).astype("f8" if form == "double" else "f4"), *method)
    found = read(ark_to_records(path, tmp_path / "out").records)
    assert [len(matrix) for matrix in found.values()] == [20, 0, 1]
    np.testing.assert_allclose(
        found["long"], np.random.default_rng(0).normal(size=(20, 3)), atol=0.03 * len(method) + 1e-5
    )


@pytest.mark.parametrize(
    "ark",
    [ARK, "\ufeff" + ARK.replace("\n", "\r\n\r\n"), "a\t[1\t2\n3 4]\nb [\n5 6\n]\nc []", gzip.compress(ARK.encode())],
)
def test_transcripts_are_joined_by_id(convert, ark):
    done = convert(ark, "\ufeffc\r\n\r\nb\tпять  六 \r\na one", compression="gzip")
    assert done.records.endswith("out.records.gz") and done.num_records == 3
    assert plain(read(done.records)) == MATRICES
    assert Path(done.text).read_bytes() == "one\nпять 六\n\n".encode()


@pytest.mark.parametrize(
    ("ark", "txt", "cause"),
    [
        (ARK, "a x\nc z\n", r"in\.ark.*line 4.*'b' has no transcript"),
        (ARK, "a\nb\nc\nd\n", r"in\.text.*line 4.*'d' is in no archive"),
        (ARK, "a\nb\na\n", r"line 3.*'a' is also at.*line 1"),
        (ARK + "a [ 1 2 ]", None, "line 6.*'a' is also at"),
        (ARK + "d [ 1 2 3 ]", None, "line 6.*depth is 3"),
        (ARK + "d [\n1 2\n3 ]", None, "line 8.*row of 1 values"),
        (ARK + "d [\n1 2\n3,5 4 ]", None, "line 8.*'3,5'"),
        (ARK + "d [\n1 2\n", None, "no closing"),
        ("a feats.ark:12\n", None, r"\.scp"),
        ("a 16777217\n", None, "float32 cannot hold"),
        (b"a \0BFM " + struct.pack("<bibi", 4, 2, 4, 2) + bytes(15), None, "cut short"),
        (b"a \0BFM " + struct.pack("<bibi", 4, 1 << 30, 4, 1 << 30), None, "limit"),
        (b"a \0BCM " + struct.pack("<ffii", 0, 1, -1, 2), None, "damaged size"),
        (b"\x08\x01\x12", None, "Kaldi archive"),
    ],
)
def test_faults_are_named_and_leave_no_files(convert, tmp_path, ark, txt, cause):
    with pytest.raises(rio.RecordError, match=cause):
        convert(ark, txt)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.ark", "in.text"]


def test_a_name_is_never_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("touch ran |", "ark:touch ran |"):
        with pytest.raises(FileNotFoundError):
            ark_to_records(name, "out")
    with kaldi.CompressedMatrixWriter("ark:in.ark") as writer:
        writer.write("a", np.ones((2, 2), "f4"), kaldi.CompressionMethod.kAutomaticMethod)
    shutil.move("in.ark", "touch ran |")
    assert ark_to_records("touch ran |", "out").num_records == 1 and not Path("ran").exists()
    monkeypatch.setitem(sys.modules, "kaldi_native_io", None)
    with pytest.raises(ImportError, match=r"pip install 'torchrec_io\[kaldi\]'"):
        ark_to_records("touch ran |", "other")


def test_inputs_and_earlier_outputs_are_kept(convert, tmp_path):
    done = convert(ARK, "a\nb\nc\n")
    with pytest.raises(FileExistsError):
        convert(ARK)
    with pytest.raises(ValueError, match="is an input"):
        ark_to_records(tmp_path / "in.ark", tmp_path / "out", done.text, overwrite=True)
