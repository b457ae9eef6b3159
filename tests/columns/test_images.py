"""Images decode as Pillow decodes them, and broken or oversized ones name their record."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import encoded
from PIL import Image
from support import example, plain, strings, write_payloads

import torchrec_io as rio
from torchrec_io import Feature
from torchrec_io.columns.codecs.images import resize


def picture(height, width):
    coarse = np.random.default_rng(height).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def dataset(tmp_path, files, *shape, dtype="uint8", **options):
    path = write_payloads(tmp_path / "images.tfrecord", [example(x=strings(file)) for file in files])
    return rio.TFRecordDataset(path, {"x": Feature(dtype, shape, encoding="image", **options)})


def png(height, width, depth, colour_type, rows):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)


JPEG, PNG = encoded(picture(40, 48), "JPEG"), encoded(picture(40, 48))
KINDS = [
    *(encoded(picture(40, 48).convert(mode), "JPEG") for mode in ("RGB", "L", "CMYK")),
    encoded(picture(40, 48), "JPEG", progressive=True, subsampling=0),
    JPEG[:-2] + b"stray bytes" + JPEG[-2:],
    JPEG.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1) + b"trailing bytes",
    *(encoded(picture(40, 48).convert(mode)) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
    *(encoded(picture(40, 48), kind) for kind in ("WEBP", "BMP", "GIF")),
]


@pytest.mark.parametrize("shape", [(), (40, 48, 3), (40, None, 4)])
def test_files_as_people_save_them(tmp_path, shape):
    for file, record in zip(KINDS, dataset(tmp_path, KINDS, *shape), strict=True):
        stored = Image.open(io.BytesIO(file))
        wanted = np.asarray(stored.convert("RGBA" if 4 in shape else "RGB"), int)
        assert np.abs(record["x"] - wanted).max() <= (stored.mode == "CMYK")


def test_channels_as_stored_and_other_dtypes(tmp_path):
    assert [r["x"].shape[2] for r in dataset(tmp_path, KINDS[:12], None, None, None)] == [
        3,
        1,
        3,
        3,
        3,
        3,
        3,
        4,
        1,
        2,
        3,
        1,
    ]
    for file, record in zip([JPEG, PNG], dataset(tmp_path, [JPEG, PNG], dtype="float32")):
        assert record["x"].dtype == np.float32 and np.array_equal(record["x"], Image.open(io.BytesIO(file)))


@pytest.mark.parametrize(("channels", "colour_type"), [(1, 0), (2, 4), (3, 2), (4, 6)])
def test_sixteen_bits_are_kept(tmp_path, channels, colour_type):
    pixels = np.random.default_rng(0).integers(0, 1 << 16, (3, 5, channels))
    file = png(3, 5, 16, colour_type, [row.astype(">u2").tobytes() for row in pixels])
    assert np.array_equal(dataset(tmp_path, [file], None, None, None, dtype="uint16").head(1)[0]["x"], pixels)
    with pytest.raises(rio.SchemaError, match="16-bit"):
        list(dataset(tmp_path, [file], 3, 5, channels))


def test_unequal_sizes_pad_and_give_their_shapes(tmp_path):
    batch = next(iter(dataset(tmp_path, [encoded(picture(5, 9)), encoded(picture(7, 2))]).batch(2)))
    assert plain(batch["x_shape"]) == [[5, 9, 3], [7, 2, 3]] and batch["x"].shape == (2, 7, 9, 3)
    assert np.array_equal(batch["x"][1, :, :2], picture(7, 2)) and not batch["x"][1, :, 2:].any()


@given(st.lists(st.integers(1, 70), min_size=4, max_size=4), st.integers(1, 4))
def test_bilinear_resizing_is_pillows(sizes, channels):
    pixels = np.random.default_rng(sizes).integers(0, 256, (*sizes[:2], channels), np.uint8)
    resize(pixels, out := np.empty((*sizes[2:], channels), np.uint8), "bilinear")
    planes = [Image.fromarray(pixels[..., c]).resize(sizes[:1:-1], Image.Resampling.BILINEAR) for c in range(channels)]
    assert np.abs(np.stack(planes, -1) - out.astype(int)).max() <= 1


@pytest.mark.parametrize("size", [(3, 40), (40, 3), (70, 70)])
def test_shrinking_a_lot_keeps_black_and_white(size):
    pixels = np.random.default_rng(0).integers(0, 256, (700, 900, 3), np.uint8) * np.uint8([0, 1, 0]) + np.uint8(
        [0, 0, 255]
    )
    resize(pixels, out := np.empty((*size, 3), np.uint8), "bilinear")
    assert np.abs(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR) - out.astype(int)).max() <= 1
    assert (out[..., ::2] == (0, 255)).all()


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_resizing_on_reading(tmp_path, method):
    files = [
        encoded(picture(*size), kind)
        for size in [(20, 25), (32, 24), (131, 99), (400, 300)]
        for kind in ("JPEG", "PNG")
    ]
    batch = next(iter(dataset(tmp_path, files, 32, 24, 3, resize=method).batch(8)))
    assert list(batch) == ["x"]
    for file, found in zip(files, batch["x"].numpy()):
        wanted = Image.open(io.BytesIO(file)).resize((24, 32), Image.Resampling[method.upper()])
        assert np.abs(found.astype(int) - np.asarray(wanted)).mean() < 3


def claiming(side):
    at = JPEG.index(b"\xff\xc0") + 5
    return JPEG[:at] + struct.pack(">HH", side, side) + JPEG[at + 4 :]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("options", [{}, {"shape": (40, 48, 3)}, {"shape": (8, 8, 3), "resize": True}])
@pytest.mark.parametrize(
    ("file", "kind", "message"),
    [
        (b"", rio.CorruptRecordError, "is not a sound PNG, JPEG"),
        (JPEG[:-200], rio.CorruptRecordError, "broken image"),
        (PNG[:-200], rio.CorruptRecordError, "broken image"),
        (PNG[:-20] + b"\0\0" + PNG[-18:], rio.CorruptRecordError, "broken image"),
        (claiming(12_000), rio.SchemaError, "past the limit of 134217728 pixels"),
        (png(10**6, 10**6, 8, 2, []), rio.SchemaError, "past the limit of 134217728 pixels"),
        (encoded(picture(40, 48), "GIF", save_all=True, append_images=[picture(41, 48)]), rio.SchemaError, "animation"),
    ],
    ids=range(7),
)
def test_a_bad_image_names_its_record(tmp_path, options, file, kind, message):
    ds = dataset(tmp_path, [JPEG, PNG, file], *options.get("shape", ()), resize=options.get("resize"))
    with pytest.raises(kind, match=rf"images\.tfrecord, record 2, .*feature 'x': .*{message}"):
        list(ds.batch(3))


def with_byte(file, marker, at, value):
    at += file.index(marker)
    return file[:at] + bytes([value]) + file[at + 1 :]


QUIRKS = {
    "no end marker": JPEG[:-2],
    "half an end marker": JPEG[:-1],
    "stray bytes and no end marker": JPEG[:-2] + bytes(50),
    "a later JFIF": with_byte(JPEG, b"JFIF", 5, 2),
    "YCCK": with_byte(encoded(picture(40, 48).convert("CMYK"), "JPEG"), b"Adobe", 11, 2),
    "RGB, not YCbCr": encoded(picture(40, 48), "JPEG", keep_rgb=True),
    "4:1:1": with_byte(encoded(picture(48, 64), "JPEG"), b"\xff\xc0", 11, 0x41),
    "4:4:1": with_byte(encoded(picture(64, 48), "JPEG"), b"\xff\xc0", 11, 0x14),
    "three to one": with_byte(JPEG, b"\xff\xc0", 11, 0x31),
    "a hole": JPEG[:-200] + JPEG[-2:],
    "a wrong restart": encoded(picture(40, 48), "JPEG", restart_marker_rows=1).replace(b"\xff\xd0", b"\xff\xd4"),
}


@pytest.mark.filterwarnings("ignore:a damaged JPEG")
@pytest.mark.parametrize("quirk", QUIRKS)
def test_what_pillow_decodes_is_decoded(tmp_path, quirk):
    whole = JPEG if "end marker" in quirk else QUIRKS[quirk]  # Pillow takes only some files that lack it.
    wanted = np.asarray(Image.open(io.BytesIO(whole)).convert("RGB"), int)
    ds = dataset(tmp_path, [QUIRKS[quirk]])
    assert np.abs(ds.head(1)[0]["x"] - wanted).max() <= (quirk == "YCCK")
    middle = ds.map(rio.transforms.CenterCrop("x", (8, wanted.shape[1]))).head(1)[0]["x"]
    assert np.abs(middle - wanted[len(wanted) // 2 - 4 :][:8]).max() <= (quirk == "YCCK")


def test_pixels_are_not_filled_in_silently(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="pixels filled in"):
        list(dataset(tmp_path, [QUIRKS["a hole"]]))
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(rio.CorruptRecordError, match="broken image"):
        list(dataset(tmp_path, [JPEG[:-200]]))


def test_many_large_images_are_refused_before_any_is_decoded(tmp_path):
    with pytest.raises(rio.SchemaError, match="read together past the limit"):
        list(dataset(tmp_path, [claiming(11_000)] * 30).batch(30))


@pytest.mark.parametrize("shape", [(48, 40, 3), (80, 48, 3), (20, 48, 3), (20, None, 3)])
@pytest.mark.parametrize("file", [JPEG, PNG], ids=["jpeg", "png"])
def test_another_size_is_refused(tmp_path, file, shape):
    with pytest.raises(rio.SchemaError, match=r"record 0, .*shape \(40, 48, 3\)"):
        list(dataset(tmp_path, [file], *shape))


@pytest.mark.parametrize(
    "arguments",
    [{"shape": (8, 8)}, {"resize": True}, {"shape": (8, 8, 3), "resize": (8, 8)}, {"encoding": "raw", "resize": True}],
)
def test_features_that_make_no_sense(arguments):
    with pytest.raises(ValueError, match=r"resize|shape of an image"):
        Feature("uint8", **{"encoding": "image", **arguments})
