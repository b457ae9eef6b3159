import gzip
import math

import numpy as np
import pyarrow.csv
import pytest
import torch
from support import plain

import torchrec_io as rio
from torchrec_io import Feature
from torchrec_io.formats.text import csv_header, scanning

CLEAN = 'id,name,price\n007,"Zoë, 世界",1.5\n012,Боб,-2.25\n'
ROWS = [{"id": "007", "name": "Zoë, 世界", "price": 1.5}, {"id": "012", "name": "Боб", "price": -2.25}]


@pytest.fixture
def table(tmp_path):
    def make(*contents, **options):
        paths = [tmp_path / f"{len(list(tmp_path.iterdir()))}-{i}.csv" for i in range(len(contents))]
        for path, content in zip(paths, contents):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return rio.CsvDataset(paths, **options)

    return make


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        (gzip.compress(CLEAN.encode()), {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace("\n", "\r\r\n"), {}),
        (CLEAN.rstrip(), {}),
        ("\n" + CLEAN.replace("\n", "\n\n  \n"), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        ("sep=,\n" + CLEAN, {}),
        ("id;name;price\n007;Zoë, 世界;1,5\n012;Боб;-2,25\n", {}),
        ("id\tname\tprice\n007\tZoë, 世界\t1.5\n012\tБоб\t-2.25\n", {}),
        ("id|name|price\n007|Zoë, 世界|1.5\n012|Боб|-2.25\n", {}),
        ('id, name, price\n007, "Zoë, 世界", 1.5\n012, Боб, -2.25 \n', {}),
        ('"id";"name";"price"\n"007";"Zoë, 世界";"1.5"\n"012";"Боб";"-225e-2"\n', {}),
        ('id,name,price\n007,"Zoë, 世界","1,5"\n012,Боб,"-2,25"\n', {"decimal": ","}),
        ('A "title\n\n' + CLEAN, {"skip": 1}),
        (CLEAN + ",,\n,,\n", {}),
        (CLEAN.replace("\n", "\n,,\n"), {"empty_rows": "skip"}),
        ('id, name, price\n007,"Zoë, 世界", 1.5\n012, Боб, -2.25\n', {}),
        (CLEAN.encode("gb18030"), {"encoding": "gb18030"}),
        (CLEAN.partition("\n")[2], {"header": ["id", "name", "price"]}),
        (CLEAN.partition("\n")[2], {"header": False, "features": ["id", "name", "price"]}),
    ],
)
def test_files_as_people_save_them(table, content, options):
    assert plain(list(table(content, **options))) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + '1,"a\nb",2\n1,2\n', "line 6.*2 fields where 3"),
        (CLEAN + "1,a,2,5\n", "line 4.*4 fields.*decimal comma"),
        (CLEAN.replace("\n", "\r") + "1\r", "line 4.*1 field "),
        ("Sales\n" + CLEAN, "line 2.*title.*skip="),
        ("Sales\n\na;b\n1;2\n3;4\n", "line 3.*title.*skip="),
        ("Sales,,\n,,\n" + CLEAN, "line 3.*second header.*skip="),
        ("Sales,\na,b\nc,d\n", "line 2.*no name.*title.*skip="),
        ("Sales\nx\n1\n2\n", "line 2.*second header"),
        ("x,y\nkg,m\n1,2\n3,4\n", "line 2.*second header"),
        ("x y\n1 a\n2 b\n", "separated by spaces"),
        ('x  y\n1  "a b"\n2  c\n', "separated by spaces"),
        (CLEAN + ",,\n1,a,2\n", "line 4.*empty_rows="),
        ("x\n1\n\n2\n", "line 3.*empty_rows="),
        (CLEAN + CLEAN, "line 4.*'id'.*header is repeated"),
        (("a,b\n" + "1,2\n" * 200) * 2, "line 202.*'a'.*header is among the rows"),
        ("ham,see you\nspam,win\nham,ok\n", "line 3.*'ham' recurs.*header=False.*header=True"),
        ("a.png, cat\n" + "b.png, dog\n" * 500 + "c.png, cat\n", "line 502.*cat' recurs"),
        ('id\ttok\n1\t"\n2\tHi\n\n3\t"\n4\t.\n', "line 2.*lone quotes.*quote=None"),
        ('id\ttext\r\n1\t"Go\r\n2\thome"\r\n', "line 2.*lone quotes.*quote=None"),
        ('id\tform\tlemma\n1\ta\ta\n2\t"\t"\n', "line 3.*2 fields.*quote=None"),
        ("a;b,c\nd;e,f\n", "line 1.*';' or at ','.*delimiter="),
        ("a;b\n1,5;331.000.000\n2,5;83.000.000\n", "line 3.*'83.000.000'.*thousands"),
        (CLEAN + '1,"a,2\n', "line 4.*never closed"),
        (CLEAN + '1,"a" b,2\n', "line 4.*quote=None"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "line 1.*header=False"),
        ("a,a\n1,2\n", "2 columns are named 'a'"),
        ("a\tb\n1\t2,5\n", "line 2.*'b'.*decimal=','"),
        ("a;b\n1;2,500\n", "'2,500'.*thousands"),
        ("a;b\n1,5;2.500\n", "'2.500'.*thousands"),
        *((f"a,b\n1,2\n3,{value}\n", "line 3.*looks like a number") for value in ("$5", "5%", "−5", "１．５", "٣")),
        ("a,b\n1,2\n3,?\n", r"line 3.*na_value='\?'"),
        (b"a,b\n1,2\n3,caf\xe9\n", "line 3.*'b'.*encoding="),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (CLEAN.encode("utf-16-le"), "UTF-|encoding="),
        (b"PK\3\4....", "ZIP"),
    ],
)
def test_doubtful_files_name_the_cause(table, content, message):
    with pytest.raises(rio.RecordError, match=rf"0-0\.csv.*({message})"):
        len(table(content))


@pytest.mark.parametrize(
    ("values", "dtype", "wanted"),
    [
        ("1 -2 +3", "int64", [1, -2, 3]),
        ("9007199254740993 -9223372036854775808", "int64", [(1 << 53) + 1, -(1 << 63)]),
        ("1 1700000000.123 -inf", "float64", [1, 1700000000.123, -math.inf]),
        ("true FALSE", "bool", [True, False]),
        *((text, "str", text.split()) for text in ("1 007", "1 9223372036854775808", "0.5 9007199254740993")),
        *((text, "str", text.split()) for text in ("1 2 y", "NA DE", "1.2.3 10.0.0.1", "2024-01-02", "1 true")),
        *((text, "str", text.split()) for text in ("192.168.100.200 10.100.200.123", "612.345.678 698.765.432")),
    ],
)
def test_types_are_inferred_over_all_files_and_alter_nothing(table, values, dtype, wanted):
    ds = table(*(f"x\n{value}\n" for value in values.split()))
    assert ds.features == {"x": Feature(dtype)}
    assert [plain(record["x"]) for record in ds] == wanted


def test_missing_values(table):
    ds = table('n,x,s\n1,,a\nNA,2.5,""\n-9,null,-9\n', na_value=-9, float_dtype=torch.float32)
    batch = next(iter(ds.batch(3)))
    assert batch["x"].dtype == torch.float32 and batch.pop("x").isnan().tolist() == [True, False, True]
    assert plain(batch) == {
        "n": [1, -1, -1],
        "n_present": [True, False, False],
        "x_present": [False, True, False],
        "s": ["a", "", ""],
        "s_present": [True, False, False],
    }


def test_given_features(table):
    features = {"s": Feature(bytes, default=b"?"), "n": Feature("int8", default=-1), "u": Feature("uint64", default=0)}
    ds = table('n,other,s,u\n3.0,x,"a""b",18446744073709551615\n,,,\n', features=features)
    assert plain(list(ds)) == [{"s": b'a"b', "n": 3, "u": (1 << 64) - 1}, {"s": b"?", "n": -1, "u": 0}]
    assert table(CLEAN, features={"id": Feature("int32"), ...: ...}).head(1) == [{**ROWS[0], "id": 7}]
    assert list(table(CLEAN, features=["price"])) == [{"price": 1.5}, {"price": -2.25}]


@pytest.mark.parametrize(
    ("value", "cause"), [("300", "int8 cannot"), ("1.5", "int8 cannot"), ("x", "not a number"), ("", "missing")]
)
def test_a_value_that_does_not_fit_names_its_place(table, value, cause):
    with pytest.raises(rio.SchemaError, match=f"record 1, line 3.*feature 'b'.*{cause}"):
        len(table(f"a,b\n1,2\n3,{value}\n", features=dict.fromkeys("ab", Feature("int8"))))


@pytest.mark.parametrize(("feature", "value"), [("float16", b"1e9"), ("str", b""), ("bytes", b""), ("str", b"\xff")])
def test_a_late_row_is_refused_when_the_file_is_opened(table, monkeypatch, feature, value):
    monkeypatch.setattr(scanning, "CHUNK", 100)
    monkeypatch.setattr(csv_header, "SAMPLE", 50)
    with pytest.raises(rio.RecordError, match=r"line 502.*feature 'b'"):
        _ = table(b"a,b\n" + b"1,2\n" * 500 + b"3," + value, features={"b": Feature(feature), ...: ...}).features


def test_a_column_that_float_dtype_cannot_hold_is_float64(table):
    ds = table("a,b\n0.5,0.5\ninf,-1e300\n", float_dtype="float32")
    assert ds.features == {"a": Feature("float32"), "b": Feature("float64")}
    assert plain(list(ds))[1] == {"a": math.inf, "b": -1e300}


def rows(ds):
    return [list(record.values()) for record in plain(list(ds))]


@pytest.mark.parametrize(
    ("content", "options", "wanted"),
    [
        ("1,cat;dog\n", {"header": ["a", "b"]}, [[1, "cat;dog"]]),
        ("cat;dog,1\n", {"header": False}, [["cat;dog", 1]]),
        ("x,a;b;c\n", {"header": ["a", "b"]}, [["x", "a;b;c"]]),
        ("1,a\tb\tc\n", {"header": ["a", "b"]}, [[1, "a\tb\tc"]]),
        ("1,5;2\n", {"header": ["a", "b"]}, [[1.5, 2]]),
        ("1|Doe, J\n", {"header": ["a", "b"]}, [[1, "Doe, J"]]),
        ("a;b\nc;d\n", {"header": ["a"]}, [["a;b"], ["c;d"]]),
        ("room 1\nroom 2\n", {"header": ["a"]}, [["room 1"], ["room 2"]]),
        ("1  2\n", {"header": ["a", "b", "c"], "delimiter": " ", "features": ["c"]}, [[2]]),
        ("name,2024\nx,1\n", {"features": {"2024": Feature("int8")}}, [[1]]),
        ("a\nx\n1\n2\n", {"features": {"a": Feature(str)}}, [["x"], ["1"], ["2"]]),
        ("word\nword\n", {"features": ["word"]}, [["word"]]),
        ("word\nword\n", {"header": True}, [["word"]]),
        ("word,n\nword,1\n", {}, [["word", 1]]),
        ('1\t"\n2\t"\n', {"header": False, "quote": None}, [[1, '"'], [2, '"']]),
        ('a\t"\nb\t"\n', {"header": False, "quote": '"'}, [["a", "\nb\t"]]),
        ('1\t"a\nb"\n', {"header": False}, [[1, "a\nb"]]),
        ('1,"a\n2,b"\n', {"header": False}, [[1, "a\n2,b"]]),
    ],
)
def test_what_is_given_or_plain_is_not_doubted(table, content, options, wanted):
    assert rows(table(content, **options)) == wanted


@pytest.mark.parametrize("features", [None, {"n": Feature("int8"), "s": Feature(str)}])
@pytest.mark.parametrize(
    ("content", "options", "wanted"),
    [
        ("n, s\n1, a\n2,  b\n", {}, ["a", "b"]),
        ("n, s\n1, a\n2,  b\n", {"trim": False}, [" a", "  b"]),
        ("n, s\n" + "1, a\n" * 200 + "2,b\n", {}, [" a"] * 200 + ["b"]),
        ("n,s\n1, a\n2,b\n", {"trim": True}, ["a", "b"]),
        ("n,s\n1, a\n", {}, [" a"]),
        ("n\t s\n1\t a\n", {}, [" a"]),
        ("1, a\n2,  b\n", {"header": ["n", "s"]}, [" a", "  b"]),
        ("x, 1, a\n", {"header": ["x", "n", "s"]}, ["a"]),
        ('1," a"\n', {"header": ["n", "s"]}, [" a"]),
    ],
)
def test_text_keeps_its_spaces_unless_the_whole_file_has_them(table, monkeypatch, features, content, options, wanted):
    monkeypatch.setattr(scanning, "CHUNK", 100)
    monkeypatch.setattr(csv_header, "SAMPLE", 50)
    assert [record["s"] for record in table(content, features=features, **options)] == wanted


@pytest.mark.parametrize("na_value", ["?", " ?"])
def test_a_mark_of_a_missing_value_may_have_spaces_around_it(table, na_value):
    assert [record["b"] for record in table("a, b\n1,  ? \n2,3\n", na_value=na_value)] == [-1, 3]


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("  x     y  z\n 1.5  18  a\n\n12.5   0  b  \r\n", [[1.5, 18, "a"], [12.5, 0, "b"]]),
        ("x  y\n1  2\n", [[1, 2]]),
        ("x y \n1 2 \n", [[1, 2]]),
        ('x   y\tz\n1   2\t"a  b"\n10  "3"  ""\n', [[1, 2, "a  b", True], [10, 3, "", False]]),
        ("x y z\n1  3\n4 5 6\n", [[1, -1, False, 3], [4, 5, True, 6]]),
        ("x" + " " * 200 + "y\n1" + " " * 63 + "2", [[1, 2]]),
    ],
)
def test_columns_aligned_with_spaces(table, content, wanted):
    assert rows(table(content, delimiter=" ")) == wanted


def test_files_line_up_by_name(table):
    ds = table("a,b\n1,0.5\n", "", "b;a\n1,5;2\n", "a\tb\n", "b\ta\n2.5\t3\n")
    assert plain(next(iter(ds.batch(3)))) == {"a": [1, 2, 3], "b": [0.5, 1.5, 2.5]}
    with pytest.raises(rio.SchemaError, match=r"-1\.csv, feature 'b'.*no such column.*'B'"):
        list(table("a,b\n1,2\n", "a,B\n1,2\n"))
    assert [r["b"] for r in table("a,b\n1,2\n", "a\n1\n", features={"b": Feature("int64", default=7)})] == [2, 7]


def test_headers(table):
    assert list(table("1,a\n", header=False)) == [{"column_0": 1, "column_1": "a"}]
    assert list(table("1,a\n", header=False, features=["column_1"])) == [{"column_1": "a"}]
    assert list(table(',2024,"a ""b"""\n0,1,2\n', header=True)) == [{"column_0": 0, "2024": 1, 'a "b"': 2}]
    assert list(table('a\tb\n"x\t5" y\n', quote=None)) == [{"a": '"x', "b": '5" y'}]
    assert list(table("text\nsure; why not\nno\n")) == [{"text": "sure; why not"}, {"text": "no"}]


@pytest.mark.parametrize(
    "options",
    [
        {"header": 0},
        {"header": "a"},
        {"delimiter": "::"},
        {"encoding": "utf-16"},
        {"empty_rows": True},
        {"decimal": ""},
    ],
)
def test_bad_options_are_refused_at_once(table, options):
    with pytest.raises(ValueError, match=r"must be|cannot be"):
        table(CLEAN, **options)


def test_agrees_with_pyarrow_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "CHUNK", 997)
    monkeypatch.setattr(csv_header, "SAMPLE", 500)
    rng = np.random.default_rng(0)
    wanted = pyarrow.table(
        {
            "x": rng.normal(size=3000) * 10.0 ** rng.integers(-300, 10, 3000),
            "n": rng.integers(-(1 << 63), (1 << 63) - 1, 3000),
            "s": ["w" + "".join(rng.choice(list('ab ,;"\n\ré'), size)) for size in rng.integers(0, 50, 3000)],
            "b": rng.random(3000) < 0.5,
        }
    )
    pyarrow.csv.write_csv(wanted, tmp_path / "a.csv")
    found = plain(list(rio.CsvDataset(tmp_path / "a.csv").enumerate().shuffle()))
    assert sorted(found, key=lambda row: row["index"]) == [{**r, "index": i} for i, r in enumerate(wanted.to_pylist())]


@pytest.mark.parametrize(("text", "expected"), [(",\n1,2\n,\n", [-1, 1, -1]), (",", [-1])])
def test_empty_rows_that_start_a_file_without_a_header_are_kept(tmp_path, text, expected):
    (tmp_path / "data.csv").write_text(text)
    features = dict.fromkeys("ab", rio.Feature("int64", default=-1))
    assert [record["a"] for record in rio.CsvDataset(tmp_path / "data.csv", features, header=["a", "b"])] == expected


@pytest.mark.parametrize("size", range(58, 68))
def test_fields_of_any_width_beside_quoted_ones(table, size):
    row = {"a": "x" * size, "b": "y,z", "c": "w" * (3 * size), "d": "v"}
    assert list(table("a,b,c,d\n" + "\n".join(['{a},"{b}",{c},{d}'.format(**row)] * 2))) == [row] * 2


def column(*values):
    return "x\n" + "".join(f"{value}\n" for value in values)


@pytest.mark.parametrize(
    ("values", "word"),
    [
        ([1, 2, 3, "unknown", 4, 5], "unknown"),
        ([0.5] * 300 + ["1O.5"] * 3, "1O.5"),
        ([0.5] * 30 + ["n.a."] * 3, "n.a."),
    ],
)
def test_a_stray_word_does_not_turn_numbers_into_text(table, values, word):
    files = column(7, 8), column(*values)
    with pytest.raises(rio.SchemaError, match=rf"-1\.csv, line {values.index(word) + 2}.*'x'.*na_value='{word}'"):
        list(table(*files))
    assert table(*files, na_value=word).features["x"].optional
    assert table(*files, features={"x": Feature(str)}).head(1) == [{"x": "7"}]


@pytest.mark.parametrize(
    "values",
    [
        [*range(500, 900), "C536"],
        ["01067", *range(80331, 80400), "none"],
        [*range(1, 23), "X", "Y"],
        [2, 4, "more"] * 50,
        [250.01, 401.9] * 50 + ["V45"] * 5,
    ],
)
def test_codes_that_are_mostly_digits_are_text(table, values):
    assert [record["x"] for record in table(column(*values))] == list(map(str, values))


def test_words_in_another_file_make_a_column_text(table):
    assert table(column(*range(9), "a"), column("b", "c")).features == {"x": Feature(str)}


SALES = "id,item,count,price\n1,a,2,0.5\n2,b,1,1.25\n3,c,3,2\n4,d,2,1\n5,e,2,0.25\n"


@pytest.mark.parametrize("last", ["Total,,10,5", ",Grand total:,10,1", "ИТОГО,,10,", ",all,10,5", "6,Total (EUR),10,5"])
def test_a_row_of_totals_is_no_record(table, last):
    ds, clean = table(f"{SALES}{last}\n"), plain(list(table(SALES)))
    with pytest.raises(rio.SchemaError, match=r"0\.csv, record 5, line 7.*totals.*skip_damaged=.*Feature"):
        len(ds)
    with pytest.warns(UserWarning, match="left out 2.*totals"):
        assert plain(list(table(*[f"{SALES}{last}"] * 2, skip_damaged=2))) == clean * 2
    with pytest.warns(UserWarning, match="left out 2.*totals"):
        assert plain(list(table(f"{SALES}{last}\n,,,\n", skip_damaged=2))) == clean
    assert len(list(table(SALES + last, features={"count": Feature("int8", default=0)}))) == 6


@pytest.mark.parametrize(
    "content",
    [
        "id,x\n1,a\n2,b\n3,\n",
        SALES + "6,f,10,5\n",
        SALES + ",,10,5\n",
        SALES + "6,sum,,3\n",
        "id,word\n1,a\n2,b\n3,total\n",
        "name,n\na,0\nb,1\nc,0\nd,1\ne,1\nf,3\n",
        "firm,sales\nShell,380\nBP,240\nTotal,260\n",
        column(1, -1, 1, -1, 1, 1),
        column(0, 0, 0, 0, 0, 0),
        column(1, 1, 2, 4, 8, 16, 32),
        column(1, 2, 3, 4, "inf", "inf"),
    ],
)
def test_a_real_last_row_is_kept(table, content):
    assert len(list(table(content))) == content.count("\n") - 1
