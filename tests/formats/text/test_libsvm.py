import collections
import gzip
import inspect

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from support import plain

import torchrec_io as rio


@pytest.fixture
def svm(tmp_path):
    def read(content, num_features=10, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.svm"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return plain(list(rio.LibSVMDataset(path, num_features, **options)))

    return read


@pytest.mark.parametrize("zero_based", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_agrees_with_scikit_learn(tmp_path, zero_based, dtype):
    rng, path = np.random.default_rng(0), str(tmp_path / "a.svm")
    data = rng.normal(size=(500, 40)) * 10.0 ** rng.integers(-20, 20, (500, 40)) * (rng.random((500, 40)) < 0.1)
    dump_svmlight_file(data, rng.normal(size=500), path, zero_based=zero_based, comment="a", query_id=np.arange(500))
    x, y, queries = load_svmlight_file(path, n_features=40, dtype=dtype, zero_based=zero_based, query_id=True)
    sparse = next(iter(rio.LibSVMDataset(path, 40, dtype, zero_based=zero_based).batch(500, layout="jagged")))
    wanted = {"label": y.astype(dtype), "qid": queries, "indices": x.indices, "values": x.data}
    for name, values in {**wanted, "indices_offsets": x.indptr}.items():
        np.testing.assert_array_equal(sparse[name], values)
    dense = next(iter(rio.LibSVMDataset(path, 40, dtype, dense=True, zero_based=zero_based).batch(500)))
    assert list(dense) == ["label", "qid", "values"]
    np.testing.assert_array_equal(dense["values"], x.toarray())


@pytest.mark.parametrize(
    "content",
    [
        "+1 1:0.5 3:2\n-1\n",
        "\ufeff# Заголовок\r\n\r\n 1\t3:2  1:.5 # a:b\r\n  \r\n-1#",
        "1 3:1.5 1:5e-1 3:0.5\n-1 \n\n",
        gzip.compress(b"1 1:0.5 3:2\n-1"),
    ],
)
def test_spellings_of_the_same_rows(svm, content):
    assert svm(content) == [
        {"label": 1, "indices": [1, 3], "values": [0.5, 2]},
        {"label": -1, "indices": [], "values": []},
    ]
    assert [record["values"] for record in svm(content, 3, dense=True, zero_based=False)] == [[0.5, 0, 2], [0, 0, 0]]


def test_label_lists_and_occasional_queries(svm):
    found = svm("1,2 qid:9007199254740993 0:1\n 1:1\n", multilabel=True)
    assert [(r["label"], r["qid"], r["qid_present"]) for r in found] == [([1, 2], (1 << 53) + 1, True), ([], -1, False)]


def test_integers_are_exact(svm):
    found = svm("1.0 1:9007199254740993 1:2\n", dtype="int64", label_dtype="int32")
    assert found == [{"label": 1, "indices": [1], "values": [(1 << 53) + 3]}]


@pytest.mark.parametrize(
    ("line", "options", "cause"),
    [
        ("1 11:1", {}, "index 11.*num_features=10$"),
        ("1 10:1", {}, "zero_based=False"),
        ("1 0:1", {"zero_based": False}, "index 0"),
        ("1 -1:1", {}, "'-1:1' where index:value"),
        ("1 99999999999999999999:1", {}, "where index:value"),
        ("1 2", {}, "'2' where index:value"),
        ("Training data", {}, "'data' where index:value"),
        ("1 2:", {}, "not a number"),
        ("2:1 3:1", {}, "'label'.*not a number"),
        ("1 2:0,5", {}, "not a comma"),
        ("1,2 2:1", {}, "multilabel=True"),
        ("1 qid:x", {}, "'qid'"),
        ("0.5 1:1", {"label_dtype": "int64"}, "int64 cannot hold"),
        ("1 1:1e39", {}, "float32 cannot hold"),
        ("1 1:100 1:100", {"dtype": "int8"}, "cannot hold the sum"),
    ],
)
def test_faults_name_their_line(svm, line, options, cause):
    with pytest.raises(rio.RecordError, match=rf"0\.svm, record 1, line 3.*{cause}"):
        svm(f"1 1:1\n# comment\n{line}\n1 1:1\n", **options)


def test_the_real_ranking_file(shared):
    path = shared / "other" / "train.txt"
    found = list(rio.LibSVMDataset(path, 136, dense=True, zero_based=False))
    assert len(found) == len(path.read_text().splitlines())
    for record, line in zip(found, path.read_text().splitlines()):
        (label, query, *pairs), sums = line.split(), collections.Counter()
        for pair in pairs:
            sums[int(pair.split(":")[0])] += float(pair.split(":")[1])
        assert (str(record["label"]), f"qid:{record['qid']}") == (label, query)
        np.testing.assert_allclose(record["values"], [sums[i] for i in range(1, 137)], atol=1e-6)


def test_the_dataset_shows_and_checks_its_sources_options():
    assert list(inspect.signature(rio.LibSVMDataset).parameters)[:3] == ["files", "num_features", "dtype"]
    with pytest.raises(TypeError, match=r"LibSVMDataset.*missing a required argument: 'num_features'"):
        rio.LibSVMDataset("x")
    with pytest.raises(TypeError, match=r"LibSVMDataset.*'dens'; it takes files, num_features, .*dense"):
        rio.LibSVMDataset("x", 3, dens=True)
