import pickle

import pytest
import torch

import torchrec_io as rio
from torchrec_io import Vocabulary


@pytest.fixture
def load(tmp_path):
    def read(content, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.txt"
        path.write_bytes(content.encode())
        return Vocabulary.from_file(path, **options)

    return read


def test_tokens_to_ids_and_back():
    vocabulary = pickle.loads(pickle.dumps(Vocabulary(["<s>", "</s>", "<unk>", "a", "é"])))
    assert vocabulary.encode(" a  b\té", bos=True, eos="</s>").tolist() == [0, 3, 2, 4, 1]
    assert vocabulary.encode([b"a", "a b"], bos=0, eos=False).tolist() == [0, 3, 2]
    assert vocabulary.encode("").dtype == "int64"
    assert vocabulary.decode(torch.tensor([4, 3])) == ["é", "a"]
    assert (vocabulary["a"], vocabulary["b"], "b" in vocabulary, len(vocabulary)) == (3, 2, False, 5)
    for number in (-1, 5):
        with pytest.raises(IndexError):
            vocabulary.token(number)


def test_unknown_tokens_need_a_default():
    assert Vocabulary(["a"], default=-1)["b"] == -1
    assert Vocabulary(["a", "?"], default="?")["b"] == 1
    with pytest.raises(KeyError, match="no default"):
        Vocabulary(["a"]).encode("a b")
    with pytest.raises(KeyError, match="bos"):
        Vocabulary(["a", "<unk>"]).encode("a", bos="<s>")


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a\n \nж", {}),
        ("\ufeffa \r\n \r\nж\r\n\r\n   \r\n", {}),
        ("a\t0\n \t-1.5\nж\t-2e-3\n", {"counts": True}),
    ],
)
def test_files_as_people_save_them(load, content, options):
    assert load(content, **options).tokens == ("a", " ", "ж")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no tokens"),
        ("a\n\nb\n", "line 2.*empty"),
        ("a\nb\na\n", "line 3.*on line 1 too"),
        ("a\n a\n", "verbatim=True"),
        ("the 120\nof 80\n", "counts=True"),
    ],
)
def test_doubtful_files_name_the_cause(load, content, message):
    with pytest.raises(rio.RecordError, match=message):
        load(content)


def test_saving(tmp_path):
    tokens = ("a", " a", "class 1", "\u2028")
    Vocabulary(tokens).save(tmp_path / "v")
    assert Vocabulary.from_file(tmp_path / "v", verbatim=True).tokens == tokens
    with pytest.raises(FileExistsError):
        Vocabulary(tokens).save(tmp_path / "v")
    with pytest.raises(ValueError, match="line"):
        Vocabulary(["a\nb"]).save(tmp_path / "w")


def test_counting_covers_every_rank(tmp_path):
    (tmp_path / "a").write_text("c b\nb a <unk>\nd d d\n")
    ds = rio.TextLineDataset(tmp_path / "a")
    for counted in (ds, ds.shuffle().shard(1, 3).batch(1), ds.map(lambda r: r["text"].split()), list(ds)):
        assert Vocabulary.from_dataset(counted).tokens == ("<pad>", "<unk>", "<s>", "</s>", "d", "b", "a", "c")
    assert Vocabulary.from_dataset(ds, specials=["?"], min_count=2).tokens == ("?", "d", "b")
    assert Vocabulary.from_dataset(["aab"], specials=["?"], max_size=2, tokenize=list).tokens == ("?", "a")
    with pytest.raises(rio.SchemaError, match="'text'"):
        Vocabulary.from_dataset(ds, "txt")
