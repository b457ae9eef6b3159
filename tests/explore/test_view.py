"""The text and HTML views."""

import base64
import io
import math
import pickle
import wave
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import field, real_files, varint, write_numbered, write_payloads

import torchrec_io as rio
from torchrec_io import Feature
from torchrec_io.explore.values import short
from torchrec_io.storage import index


class Page(HTMLParser):
    def __init__(self, dataset):
        super().__init__()
        self.tags, self.images, self.sounds, self.text = set(), [], [], ""
        self.feed(dataset._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag == "img":
            self.images.append(Image.open(io.BytesIO(base64.b64decode(dict(attrs)["src"].partition(",")[2]))))
        if tag == "audio":
            kind, _, data = dict(attrs)["src"].partition(";base64,")
            self.sounds.append((kind, base64.b64decode(data)))

    def handle_data(self, data):
        self.text += data


def written(path, records, **options):
    with rio.TFRecordWriter(path, **options) as writer:
        writer.write_batch(records)
    return rio.TFRecordDataset(writer.paths)


def both(dataset):
    return repr(dataset), Page(dataset).text


@pytest.fixture
def large(tmp_path, cache, monkeypatch):
    """A dataset that counts as too large to index for a view."""
    monkeypatch.setattr(index, "_QUICK_BYTES", 0)
    return rio.TFRecordDataset(write_numbered(tmp_path / "data", [10, 10, 10]))


def test_it_shows_files_steps_schema_and_records(tmp_path):
    records = [{"ids": np.arange(500 + i), "name": f"n{i}", **({"score": 0.5} if i else {})} for i in range(7)]
    ds = written(tmp_path / "d", records, compression="gzip").shuffle(seed=3).repeat(2).batch(4)
    for view in both(ds):
        for part in "7 records in 1 TFRecord file", "gzip", "int64[?]", "[0, 1, 2,", "(500)", "b'n2'", "missing":
            assert part in view
        assert "shuffle(seed=3) → repeat(2) → batch(4)" in view
        assert "499" not in view and "sample" not in view and str(tmp_path) not in view


def test_without_an_index_it_samples_and_says_so(large, cache):
    assert all("A sample" in view and "30 records" not in view and "[2, 2, 2," in view for view in both(large))
    assert not list(cache.glob("index-*"))
    assert large.num_records == 30
    again = rio.TFRecordDataset([file.path for file in large.source.files])
    assert all("30 records" in view and "A sample" not in view for view in both(again))


@pytest.mark.parametrize(
    ("derive", "shown"),
    [
        (lambda ds: ds.map(lambda r: {"twice": 2 * r["id"]}), "0 | 2 | 4"),
        (lambda ds: ds.map(lambda r: (torch.tensor(r["id"]), "a")), "[1, 'a']"),
        (lambda ds: ds.slice(8, None, 2).enumerate(), "8 | 10 | 12"),
        (lambda ds: rio.zip(ds, ds.rename({"id": "id2", "x": "x2"})), "id2"),
        (lambda ds: rio.concat(ds, ds), "0 | 1 | 2"),
        (lambda ds: rio.mix([ds, ds], [1, 2]), "Steps: mix"),
        (lambda ds: ds.split([0.5, 0.5])[0].map(dict), "go into split()"),
        (lambda ds: ds.filter(lambda r: 1 / 0), "go into filter()"),
        (lambda ds: ds.filter_length("x", max=3).batch(max_tokens=9, by="x"), "go into filter_length()"),
        (lambda ds: ds.slice(-3), "go into slice()"),
    ],
)
def test_derived_datasets_build_no_index(large, cache, derive, shown):
    text = repr(derive(large))
    assert shown in text and "fails" not in text
    assert not list(cache.glob("index-*"))


def test_previews_start_with_the_true_records(large):
    other = large.rename({"id": "id2", "x": "x2"})
    for ds in large.slice(7, 25, 3), large.slice(28), rio.zip(large, other), rio.concat(large.slice(0, 2), large):
        ids = [record["id"] for record in ds.head(4)]
        assert ids == [record["id"] for record in list(pickle.loads(pickle.dumps(ds)))[:4]]


def test_small_subsets_show_their_own_records(tmp_path):
    ds = rio.TFRecordDataset(write_numbered(tmp_path, [30])).filter(lambda record: record["id"] % 7 == 0)
    assert "5 records" in repr(ds) and "0 | 7 | 14" in repr(ds)


def test_data_stays_text(tmp_path):
    hostile = "<script>alert(1)</script><img src=x>\x1b[2J\u202e$x$"
    ds = written(tmp_path / "<b>\x1b.tfrecord", [{hostile: hostile}] * 2)
    for shown in ds, ds.describe():
        page = Page(shown)
        assert not page.tags & {"script", "img"}
        assert "<script>alert(1)</script>" in page.text
        assert repr(shown).replace("\n", "").isprintable()
        assert "mathjax_ignore" in shown._repr_html_()


def test_images_get_thumbnails(tmp_path):
    Image.new("RGB", (400, 200), "red").save(png := io.BytesIO(), "PNG")
    record = {"a": png.getvalue(), "broken": png.getvalue()[:60], "pixels": np.full((20, 10, 3), 9, np.uint8)}
    page = Page(written(tmp_path / "d", [record]))
    assert [image.size for image in page.images] == [(96, 48), (10, 20)]
    assert page.images[0].getpixel((5, 5))[0] > 240
    assert "PNG image, 400×200" in page.text


def png_of(pixels):
    Image.fromarray(pixels).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


@pytest.fixture
def page_of(tmp_path):
    ds = written(tmp_path / "one", [{"id": 0}])
    return lambda record: Page(ds.map(lambda _: record))


STRIPES = np.tile(np.array([0, 1, 255], np.uint8).repeat(16), (16, 1))


@pytest.mark.parametrize(
    "mask",
    [
        STRIPES,
        STRIPES[..., None].repeat(3, 2),
        torch.tensor(STRIPES).long()[None],
        png_of(STRIPES),
        png_of(STRIPES.astype(np.uint16) * 200),
    ],
    ids=["array", "three channels", "tensor", "png", "16 bits"],
)
def test_the_classes_of_a_mask_are_told_apart(page_of, mask):
    (image,) = page_of({"mask": mask}).images
    assert np.allclose(np.asarray(image)[8, 8::16, 0], [0, 127, 255], atol=3)


@pytest.mark.parametrize(("dtype", "colour"), [("u1", [255, 128, 0]), ("f4", [1, 0.5, 0]), ("f2", [2, 0, -2])])
def test_channels_may_come_first(page_of, dtype, colour):
    tensor = torch.from_numpy(np.array(colour, dtype))[:, None, None].expand(3, 16, 24)
    images = page_of({"image": tensor, "clip": tensor.expand(5, 3, 16, 24), "ids": torch.ones(3, 99)}).images
    assert [image.size for image in images] == [(24, 16)] * 3
    assert all(np.allclose(image.getpixel((5, 5)), [255, 128, 0], atol=3) for image in images)


def wav_of(seconds):
    with wave.open(out := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(32000 * seconds))
    return out.getvalue()


def test_sounds_get_players_of_a_bounded_size(page_of):
    flac = b"fLaC\x80<script>"
    page = page_of({"a": wav_of(1), "b": flac, "words": b"fLaC is a format"})
    assert page.sounds == [("data:audio/wav", wav_of(1)), ("data:audio/flac", flac)]
    assert "WAV audio, 32 kB" in page.text and "script" not in page.tags and "plays the first" not in page.text
    page = page_of(dict.fromkeys("abcdef", long := wav_of(60)))
    assert page.sounds == [("data:audio/wav", long[:320_000])] * 2 and "plays the first 320 kB" in page.text


def test_other_payloads_are_shown_by_field(tmp_path):
    message = varint(2 << 3) + varint(-5) + field(3, b"brain.Event:2") + field(5, field(1, b"loss"))
    path = write_payloads(tmp_path / "events", [message, b"plain words", b"\xff\x00\x01"])
    for view in (*both(rio.TFRecordDataset(path)), *both(rio.TFRecordDataset(path, raw=True))):
        assert "{2: -5, 3: 'brain.Event:2', 5: {1: 'loss'}}" in view
        assert "b'plain words'" in view and "ff 00 01 (3 bytes)" in view
    assert "raw=True" in repr(rio.TFRecordDataset(path))


def test_faults_are_shown_and_not_raised(tmp_path):
    path = write_numbered(tmp_path, [5]) / "part-000.tfrecord"
    assert all("ZeroDivisionError" in view for view in both(rio.TFRecordDataset(path).map(lambda record: 1 / 0)))
    path.write_bytes(path.read_bytes()[:-3])
    cut = rio.TFRecordDataset(path)
    assert all("record 4" in view and "cut short" in view for view in both(cut))
    path.write_bytes(b"")
    assert all("0 records" in view for view in both(rio.TFRecordDataset(path)))


def test_the_view_of_many_features_is_bounded(tmp_path):
    ds = written(tmp_path / "d", [{f"f{i}": i for i in range(3000)}])
    assert "first 100 of 3,000" in repr(ds) and len(ds._repr_html_()) < 100_000


def test_features_print_as_code(tmp_path):
    features = {"it's": Feature("float32", (2,), default=(math.inf, 1)), "x": Feature("int64", (None,))}
    ds = rio.TFRecordDataset(write_numbered(tmp_path, [3]), features)
    assert isinstance(ds.features, dict) and len(repr(ds.features).splitlines()) == 4
    assert eval(repr(ds.features)) == features
    assert math.isnan(eval(repr(Feature("float32", default=math.nan))).default)


MESSAGES = st.recursive(st.binary(max_size=12), lambda inner: st.lists(inner).map(lambda parts: field(1, *parts)))


@settings(max_examples=300)
@given(st.one_of(st.binary(), MESSAGES, st.binary().map(lambda rest: b"\x89PNG\r\n\x1a\n" + rest)))
def test_any_bytes_have_a_short_form(value):
    assert 0 < len(short(value, 60)) < 400


def test_every_real_case_has_a_view_and_statistics(shared):
    for folder in sorted(path for path in (shared / "tfrecord").iterdir() if path.is_dir()):
        ds = rio.TFRecordDataset(real_files(folder))
        assert all("fails" not in view and "record" in view for view in both(ds)), folder
        assert ("raw=True" in repr(ds)) == folder.name.startswith("other_")
        if not folder.name.startswith("other_"):
            assert list(ds.describe()) == list(ds.features)
