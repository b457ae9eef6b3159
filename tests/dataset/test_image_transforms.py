"""The image transforms give Pillow's pixels in torchvision's geometry, and `skip_damaged` covers broken images."""

import io
import itertools
import pickle
import runpy

import made_up
import numpy as np
import pytest
from made_up import encoded
from PIL import Image
from support import ROOT, example, ints, plain, strings, write_payloads

import torchrec_io as rio
from benchmarks.images import ours, workloads
from torchrec_io import Feature
from torchrec_io.columns.codecs import images
from torchrec_io.transforms import CenterCrop, Decode, RandomResizedCrop, Resize

IMAGE, CLIP = Feature("uint8", encoding="image"), Feature("uint8", (None, None, None, 3), encoding="image")
pytestmark = pytest.mark.filterwarnings("ignore:left out")


def picture(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def written(path, rows, features=None, **options):
    rows = [row if isinstance(row, list) else [row] for row in rows]
    write_payloads(path, [example(x=strings(*row), id=ints(i)) for i, row in enumerate(rows)])
    return rio.TFRecordDataset(path, features and {"x": features, ...: ...}, **options)


def opened(file):
    return Image.open(io.BytesIO(file)).convert("RGB")


def resized(image, side):
    return image.resize([int(side * n / min(image.size)) for n in image.size], Image.Resampling.BILINEAR)


def distance(found, wanted):
    assert found.dtype == np.uint8 and found.shape == np.shape(wanted)
    return np.abs(found - np.asarray(wanted, int))


def ids(ds):
    return [int(record["id"]) for record in ds]


JPEG = encoded(picture(61, 83), "JPEG")
CUT = JPEG[: len(JPEG) * 9 // 10]
FILES = [
    *(encoded(picture(61, 83).convert(mode), "JPEG") for mode in ("RGB", "L", "CMYK")),
    *(encoded(picture(90, 47), "JPEG", **way) for way in ({"progressive": True}, {"restart_marker_blocks": 2})),
    *(encoded(picture(70, 50).convert(mode)) for mode in ("RGB", "RGBA", "L", "LA", "P")),
    encoded(picture(1, 7)),
]


@pytest.mark.parametrize("form", ["bytes", "feature", "pixels", "pillow"])
def test_resizing_and_centre_crops_are_pillows(tmp_path, form):
    ds = written(tmp_path / "d", FILES, IMAGE if form == "feature" else None)
    if form == "pixels":
        ds = ds.map(Decode({"x": Feature("uint8", (None, None, None), encoding="image")}))
    if form == "pillow":
        ds = ds.map(lambda record: {"x": Image.open(io.BytesIO(record["x"]))})
    for file, small, middle in zip(FILES, ds.map(Resize("x", 33)), ds.map(CenterCrop("x", (20, 26), 33)), strict=True):
        wanted = resized(opened(file), 33)
        left, top = round((wanted.width - 26) / 2), round((wanted.height - 20) / 2)
        assert distance(small["x"], wanted).max() <= 2
        assert distance(middle["x"], wanted.crop((left, top, left + 26, top + 20))).max() <= 2


def test_a_small_image_gets_a_border(tmp_path):
    (record,) = written(tmp_path / "d", [JPEG]).map(CenterCrop("x", (64, 80)))
    assert not distance(record["x"], opened(JPEG).crop((2, -1, 82, 63))).any()


def test_evaluation_crops_of_photographs_are_within_two_levels(tmp_path):
    files = list(workloads.photographs(4))
    tiled = Image.fromarray(np.tile(opened(files[0]), (3, 3, 1)))  # It is decoded at half its size.
    write_payloads(tmp_path / "d", [example(image=strings(file)) for file in [*files, encoded(tiled, "JPEG")]])
    found = ours.differences(rio.TFRecordDataset(tmp_path / "d"))
    assert found[:4].max() < 0.5 and found[4] < 2


def boxes(height, width, count, **options):
    """Left, top, right and bottom of crops, from an image whose colours are its coordinates."""
    pixels = np.stack([*np.indices((height, width))[::-1], np.zeros((height, width))], -1).astype(np.uint8)
    crop = RandomResizedCrop("x", (height, width), **options).given({"x": Feature("uint8", pixels.shape)})
    column = rio.transforms.Column(np.broadcast_to(pixels, (count, *pixels.shape)))
    found = crop.apply({"x": column}, np.arange(count))["x"].values.astype(int)
    return np.hstack([found[:, 0, 0, :2], found[:, -1, -1, :2]])


def test_random_crops_are_drawn_as_torchvisions_are():
    left, top, right, bottom = boxes(75, 100, 2000, flip=True).T
    width, height = abs(right - left) + 1, bottom - top + 1
    rng = np.random.default_rng(0)
    area, ratio = 7500 * rng.uniform(0.08, 1, 99_999), np.exp(rng.uniform(*np.log([3 / 4, 4 / 3]), 99_999))
    sides = np.sqrt([area * ratio, area / ratio]).round()
    for found, wanted in zip((width, height), sides[:, (sides[0] <= 100) & (sides[1] <= 75)]):
        assert np.abs(np.percentile(found, [5, 25, 50, 75, 95]) - np.percentile(wanted, [5, 25, 50, 75, 95])).max() <= 3
    assert 0.45 < (left > right).mean() < 0.55 and abs((top + bottom).mean() - 74) < 2
    assert (top.min(), bottom.max(), left.min(), left.max()) == (0, 74, 0, 99)
    assert plain(boxes(10, 200, 2, scale=(0.9, 1))) == [[93, 0, 105, 9]] * 2


@pytest.mark.parametrize("file", FILES[:5], ids=range(5))
def test_decoding_a_part_gives_the_pixels_of_decoding_all(tmp_path, file):
    ds, crop = written(tmp_path / "d", [file] * 30), RandomResizedCrop("x", 40, flip=True)
    whole, part = (ds.map(step).map(crop).shuffle(seed=1) for step in (Decode({"x": IMAGE}), lambda record: record))
    assert np.array_equal(*([record["x"] for record in each] for each in (whole, part)))


def test_a_random_crop_is_a_crop_and_then_a_resize(tmp_path):
    (record,) = written(tmp_path / "d", [JPEG]).map(RandomResizedCrop("x", 24, scale=(1, 1), ratio=(1, 1)))
    wanted = opened(JPEG).crop((11, 0, 72, 61)).resize((24, 24), Image.Resampling.BILINEAR)
    assert distance(record["x"], wanted).max() <= 1


def test_crops_follow_from_the_position(tmp_path):
    def make():
        return written(tmp_path / "d", [JPEG] * 24).map(RandomResizedCrop("x", 8, flip=True)).shuffle(seed=3).batch(4)

    first, again = plain(list(ds := make())), plain(list(ds))
    assert set(first[0]) == {"id", "x"}
    assert len({str(crop) for batch in first + again for crop in batch["x"]}) == 48
    ds = rio.TFRecordDataset(tmp_path / "d").map(RandomResizedCrop("x", 8, flip=True)).shuffle(seed=3).batch(4)
    assert plain(list(pickle.loads(pickle.dumps(ds)).threads(0))) == first
    loader = rio.Loader(ds, num_workers=2)
    begun, state = plain(list(itertools.islice(batches := iter(loader), 2))), loader.state_dict()
    del batches
    (resumed := rio.Loader(ds.threads(3))).load_state_dict(state)
    assert begun + plain(list(resumed)) == first


@pytest.fixture
def never_whole(monkeypatch):
    monkeypatch.setattr(images, "decode_all", lambda *_: pytest.fail("an image was decoded whole"))


def test_an_image_feature_is_not_decoded_first(tmp_path, never_whole):
    ds, calls = written(tmp_path / "d", [JPEG] * 6, IMAGE), []
    kept = ds.filter(lambda record: calls.append(1) or record["id"] % 2, ["id"])
    chain = rio.concat(kept, ds.slice(0, 1)).rename({"x": "y"}).map(lambda r: {"twice": 2 * r["id"]}, only=["id"])
    (batch,) = chain.map(CenterCrop("y", 9)).batch(4)
    assert plain(batch["twice"]) == [2, 6, 10, 0] and len(calls) == 6
    assert not distance(batch["y"][3].numpy(), opened(JPEG).crop((37, 26, 46, 35))).any()


def test_two_cameras_and_mindrecord(tmp_path, never_whole):
    rio.convert.to_mindrecord(written(tmp_path / "d", [JPEG] * 3), tmp_path / "m")
    other = rio.MindRecordDataset(tmp_path / "m", {"x": IMAGE}).rename({"x": "y"})
    both = rio.zip(rio.TFRecordDataset(tmp_path / "d", {"x": IMAGE}), other)
    (batch,) = both.map(CenterCrop("x", 9)).map(CenterCrop("y", 9)).batch(3)
    assert batch["x"].shape == (3, 9, 9, 3) and batch["x"].equal(batch["y"])


@pytest.mark.parametrize("feature", [None, CLIP, Feature(bytes, (None,))], ids=range(3))
def test_frames_share_a_crop(tmp_path, feature):
    ds, crop = written(tmp_path / "d", [[JPEG] * 4] * 2, feature), RandomResizedCrop("x", 8, flip=True)
    for clips in (ds.map(crop), ds.map(crop).windows(2, over="x"), ds.windows(2, over="x").map(crop)):
        found = next(iter(clips.batch(2)))["x"]
        assert found.shape[2:] == (8, 8, 3) and (found == found[:, :1]).all() and not found[0].equal(found[1])
    assert next(iter(ds.map(Resize("x", 10)).windows(3, over="x").batch(2)))["x"].shape == (2, 3, 10, 13, 3)


@pytest.mark.parametrize("decode", [False, True])
def test_windows_of_episodes(tmp_path, decode, never_whole):
    ds = rio.TFDSDataset(made_up.write_episodes(tmp_path, [3, 5]), decode_images=decode)
    crop = CenterCrop("steps/image", 2)
    for windows in (ds.windows(2).map(crop), ds.map(crop).windows(2)):
        (batch,) = windows.batch(6)
        assert "steps/image_length" not in batch
        assert (batch["steps/image"][..., 1] == batch["steps/t"][..., None, None] % 1000).all()


@pytest.mark.parametrize("pick", [lambda frames: frames[1::2], lambda frames: np.array(frames, object)[[1, 3]]])
def test_only_chosen_frames_are_decoded(tmp_path, pick):
    ds = written(tmp_path / "d", [[b"junk", JPEG] * 2] * 3).map(lambda record: {"x": pick(record["x"])})
    (batch,) = ds.map(Decode({"x": Feature("uint8", (2, 61, 83, 3), encoding="image")})).batch(3)
    assert list(batch) == ["x"] and not distance(batch["x"][2, 1].numpy(), opened(JPEG)).any()
    assert next(iter(ds.map(CenterCrop("x", 5)).batch(3)))["x"].shape == (3, 2, 5, 5, 3)


@pytest.mark.parametrize("feature", [None, Feature("uint8", encoding="image", optional=True)])
def test_a_missing_image_is_black(tmp_path, feature):
    write_payloads(tmp_path / "d", [example(x=strings(JPEG), id=ints(0)), example(id=ints(1))])
    ds = rio.TFRecordDataset(tmp_path / "d", feature and {"x": feature}, skip_damaged=1)
    for step in (CenterCrop("x", 4), Resize("x", 4)):
        (batch,) = ds.map(step).batch(2)
        assert plain(batch["x_present"]) == [True, False] and batch["x"][0].any() and not batch["x"][1].any()


def test_bad_input_is_named(tmp_path):
    ds = written(tmp_path / "d", [JPEG, CUT])
    for step in (CenterCrop("x", 2), Resize("x", 2), Decode({"x": IMAGE})):
        with pytest.raises(rio.CorruptRecordError, match=r"d, record 1, .*feature 'x': is a broken image"):
            list(ds.map(step))
    for value in (np.zeros((3, 9, 9), np.uint8), np.zeros((9, 9, 3)), "a.jpg", np.zeros((0, 9, 3), np.uint8)):
        with pytest.raises(rio.SchemaError, match=r"feature 'x': .*uint8"):
            list(ds.map(lambda _, value=value: {"x": value}).map(Resize("x", 2)))
    for arguments in [(0,), ((1, 2, 3),), (8, (1, 0.5)), (8, (0.1, 1), (0, 1))]:
        with pytest.raises(ValueError, match=r"size|scale|ratio"):
            RandomResizedCrop("x", *arguments)


ROWS, INTACT = [JPEG, CUT, JPEG, JPEG, b"<html>", JPEG, JPEG], [0, 2, 3, 5, 6]


@pytest.mark.parametrize(
    ("feature", "step"),
    [
        (IMAGE, None),
        (Feature("uint8", (8, 8, 3), encoding="image", resize=True), None),
        (IMAGE, CenterCrop("x", 4)),
        (None, RandomResizedCrop("x", 4)),
        (None, Decode({"x": IMAGE})),
    ],
    ids=range(5),
)
def test_broken_images_are_left_out(tmp_path, feature, step, monkeypatch):
    def make(most):
        ds = rio.TFRecordDataset(tmp_path / "d", feature and {"x": feature, ...: ...}, skip_damaged=most)
        return ds.map(step) if step else ds

    written(tmp_path / "d", ROWS)
    assert ids(make(2).head(3)) == INTACT[:3] and "fails" not in repr(make(2))
    with pytest.warns(UserWarning, match="left out 2 damaged"):
        assert len(ds := make(2)) == 5
    assert ["record 1," in ds.damaged[0], "record 4," in ds.damaged[1], len(ds.damaged)] == [True, True, 2]
    with pytest.raises(rio.CorruptRecordError, match=r"record 4, .*more damage than skip_damaged=1"):
        len(make(1))
    monkeypatch.setattr(images, "check", lambda *_: pytest.fail("the scan was not kept"))
    assert ids(pickle.loads(pickle.dumps(make(2)))) == INTACT
    ranks = [list(make(2).shuffle(seed=0).shard(rank, 2).batch(2)) for rank in (0, 1)]
    assert len(ranks[0]) == len(ranks[1]) and sorted(i for b in ranks[0] + ranks[1] for i in b["id"]) == INTACT


def test_subsets_keep_their_bounds_and_mixes_their_parts(tmp_path):
    ds, crop = written(tmp_path / "d", ROWS, skip_damaged=2), CenterCrop("x", 4)
    assert ids(ds) == list(range(7)) and ids(ds.slice(1, 4).map(crop)) == [2, 3]
    assert ids(rio.concat(ds.slice(3), ds.slice(0, 3)).map(crop)) == [3, 5, 6, 0, 2]
    assert sorted(ids(rio.mix([ds.slice(0, 2), ds.slice(2)], [1, 1], num_records=8).map(crop))) == [0] * 3 + INTACT
    assert ids(ds.map(lambda record: {**record, "x": record["x"] + b"\0"}).map(crop)) == INTACT


def test_the_limit_counts_all_damage(tmp_path):
    written(tmp_path / "d", ROWS)
    (tmp_path / "d").write_bytes((tmp_path / "d").read_bytes()[:-1] + b"?")
    ds = rio.TFRecordDataset(tmp_path / "d", {"x": IMAGE}, skip_damaged=3)
    assert len(ds) == 4 and len(ds.damaged) == 3 and len(ds.filter_length("x", min=61)) == 4
    with pytest.raises(rio.CorruptRecordError, match="more damage"):
        len(rio.TFRecordDataset(tmp_path / "d", {"x": IMAGE}, skip_damaged=2))


def test_a_clip_is_left_out_whichever_frames_a_map_picks(tmp_path):
    ds = written(tmp_path / "d", [[JPEG] * 9, [JPEG] * 8 + [CUT], [JPEG] * 9], skip_damaged=1)
    picked = ds.map(lambda record, rng: {"id": record["id"], "y": [record["x"][rng.integers(9)]]}, rng=True)
    assert ids(picked.map(Decode({"y": CLIP}))) == [0, 2]
    assert ids(ds.windows(8, over="x").map(CenterCrop("x", 4))) == [0, 0, 2, 2]


def test_broken_frames_in_a_tfds_directory(tmp_path):
    payloads = [made_up.episode(0, 2), made_up.episode(1, 1, **{"steps/image": strings(CUT)}), made_up.episode(2, 3)]
    ds = rio.TFDSDataset(
        made_up.write_directory(tmp_path, made_up.EPISODE, [payloads]), "train", None, True, skip_damaged=1
    )
    assert ids(ds) == [0, 2] and ids(ds.windows(2)) == [0, 2, 2] and len(ds.damaged) == 1


def test_the_imagenet_example_learns_and_counts_each_image_once():
    right, count = runpy.run_path(str(ROOT / "examples" / "imagenet.py"))["main"]([])
    assert count == 101 and right > 90


def test_the_detection_example_finds_the_squares():
    assert runpy.run_path(str(ROOT / "examples" / "detection.py"))["main"]() > 0.9
