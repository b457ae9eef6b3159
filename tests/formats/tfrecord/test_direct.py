"""Records that are decoded straight from their maps into their batches."""

import itertools
import mmap
import os

import numpy as np
import pytest
from support import example, floats, framed, ints, plain, strings, write_payloads

import torchrec_io as rio
from torchrec_io._native import crc, guard
from torchrec_io._native.memory import with_slack
from torchrec_io.columns.blobs import Blobs
from torchrec_io.errors import RowError
from torchrec_io.formats.tfrecord import decode
from torchrec_io.formats.tfrecord.locate import Keys
from torchrec_io.formats.tfrecord.locate import locate as locate_all
from torchrec_io.storage import gather

mapped = pytest.mark.usefixtures("_maps")
FEATURES = {
    "label": rio.Feature("int64"),
    "pair": rio.Feature("float32", (2,)),
    "ids": rio.Feature("int64", (None,)),
    "boxes": rio.Feature("float32", (None, 2)),
    "frames": rio.Feature("float32", (None, 20)),
    "sound": rio.Feature("int16", (None,), encoding="raw"),
    "blob": rio.Feature("bytes"),
}


@pytest.fixture
def _maps():
    if not (guard.AVAILABLE and crc.HAS_INSTRUCTION and guard.arm()):
        pytest.skip("needs guarded maps, which a process gives up once a mapped file has shrunk")


def values_of(i, scale, salt=0):
    return {
        "label": (i + salt) * (-1) ** (i // 70),
        "pair": [i, 0.5],
        "ids": [i * 7**k for k in range(i % 13)],
        "boxes": [[i, k] for k in range(i % 3)],
        "frames": [[i + k + salt] * 20 for k in range(i * scale % 131 if scale > 1 else i % 2)],
        "sound": list(range(i * 5 % 70)),
        "blob": bytes([i % 256]) * (i * scale % 300),
    }


def payload_of(values):
    return example(
        label=ints(values["label"]),
        pair=floats(*values["pair"]),
        ids=ints(*values["ids"]),
        boxes=floats(*itertools.chain(*values["boxes"])),
        sound=strings(np.array(values["sound"], "<i2").tobytes()),
        blob=strings(values["blob"]),
        frames=[floats(*frame) for frame in values["frames"]],
    )


def written(path, scale, count=150):
    records = [values_of(i, scale) for i in range(count)]
    return records, rio.TFRecordDataset(write_payloads(path, map(payload_of, records)), FEATURES)


def padded_by_hand(records, pad_value=0, side="right", multiple_of=1, pad_to=None, truncate=False, masks=False):
    batch = {}
    for name, feature in FEATURES.items():
        rows = batch[name] = [record[name] for record in records]
        if feature.is_fixed:
            continue
        rows = [row[:pad_to] for row in rows]
        width = -(-(pad_to or max(map(len, rows))) // multiple_of) * multiple_of

        def pad(row, filler, width=width):
            rest = [filler] * (width - len(row))
            return rest + row if side == "left" else row + rest

        batch[name] = [pad(row, np.full(feature.shape[1:], pad_value).tolist()) for row in rows]
        batch[f"{name}_length"] = list(map(len, rows))
        if masks:
            batch[f"{name}_mask"] = [pad([True] * len(row), False) for row in rows]
    return batch


@pytest.mark.parametrize("scale", [1, 17])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pad_value": -3, "side": "left", "masks": True},
        {"pad_value": 7, "multiple_of": 7},
        {"pad_to": 131},
        {"pad_to": 5, "truncate": True},
    ],
)
def test_batches_are_what_padding_by_hand_gives(tmp_path, scale, options):
    records, ds = written(tmp_path / "data", scale)
    expected = [padded_by_hand(records[at : at + 37], **options) for at in range(0, len(records), 37)]
    assert plain(list(ds.batch(37, **options))) == expected


@pytest.mark.parametrize("side", ["left", "right"])
def test_columns_that_are_renamed_or_reordered_after_decoding_are_padded_anew(tmp_path, side):
    records, ds = written(tmp_path / "data", 17)
    swapped = ds.rename({"ids": "sound", "sound": "ids"}).batch(50, pad_value={"ids": 9}, side=side)
    rows = [{**record, "ids": record["sound"], "sound": record["ids"]} for record in records]
    for batch, at in zip(swapped, range(0, 150, 50), strict=True):
        assert plain(batch["ids"]) == padded_by_hand(rows[at : at + 50], 9, side)["ids"]
        assert plain(batch["sound"]) == padded_by_hand(rows[at : at + 50], 0, side)["sound"]
    for batch in rio.concat(ds, ds).shuffle(seed=0).batch(3, side=side):
        assert plain(batch) == padded_by_hand([records[abs(i)] for i in plain(batch["label"])], side=side)


@pytest.mark.parametrize("odd", [None, "missing", "long", "damaged"])
def test_fixed_shapes_are_read_a_few_records_at_a_time(tmp_path, odd):
    features = {"a": rio.Feature("int64", default=7), "b": rio.Feature("float32"), "c": rio.Feature("int64", (2,))}
    features["d"] = rio.Feature("uint8", (300,), encoding="raw")
    rows = [{"a": (-i) ** 3, "b": i / 4, "c": [i, -i], "d": [i % 256] * 300} for i in range(2500)]
    stored = [{"d": strings(bytes(r["d"])), "a": ints(r["a"]), "b": floats(r["b"]), "c": ints(*r["c"])} for r in rows]
    if odd == "missing":
        del stored[2222]["a"]
        rows[2222]["a"] = 7
    if odd == "long":
        stored[2222]["other"] = strings(bytes(300_000))
    payloads = [example(**record) for record in stored]
    data = bytearray(framed(payloads))
    data[len(framed(payloads[:2222])) + 100] ^= odd == "damaged"
    (tmp_path / "data").write_bytes(data)
    batches = rio.TFRecordDataset(tmp_path / "data", features).batch(1100)
    if odd == "damaged":
        with pytest.raises(rio.CorruptRecordError, match="record 2222"):
            list(batches)
    else:
        expected = [{name: [row[name] for row in rows[at : at + 1100]] for name in features} for at in (0, 1100, 2200)]
        assert plain(list(batches)) == expected


@pytest.mark.parametrize("size", [1, 7, 8, 9, 16, 17, 23, 24, 25])
def test_an_entry_that_is_nearly_that_of_the_first_record_is_read_as_it_is_alone(size):
    key = "abcdefghijklmnopqrstuvwxyz"[:size]
    keys = Keys.for_names([key, "other"])

    def last_of(*payloads):
        blobs = Blobs.of(list(payloads))
        try:
            found = locate_all(Blobs(with_slack(blobs.buffer.tobytes()), blobs.starts, blobs.stops), keys)
        except RowError as error:
            return error.cause
        return [(a & 0xFF, b, found.buffer[a >> 8 :][: b >> 32].tobytes()) for a, b in found.spans[-1].tolist()]

    values = [ints(5), ints(300), ints(1 << 55), ints(1 << 56), ints(-1), ints(1, 2), ints(), floats(1), floats(1, 2)]
    for first, value in itertools.product([ints(5), floats(2)], values):
        first, second = example(**{key: first}, other=ints(1)), example(**{key: value}, other=ints(1))
        for at, bit in [(0, 0), *itertools.product(range(len(second)), (1, 8, 128))]:
            changed = second[:at] + bytes([second[at] ^ bit]) + second[at + 1 :]
            assert last_of(first, changed) == last_of(changed)


@pytest.mark.parametrize("seed", range(4))
def test_records_of_single_numbers_are_read_side_by_side_whatever_comes_between(tmp_path, seed):
    rng, names = np.random.default_rng(seed), ["a", "count", "a_key_of_17_bytes", "x"]
    features = {name: rio.Feature("float32" if name == "x" else "int64", default=3) for name in names}
    rows = [
        {**{name: int(rng.integers(1 << rng.integers(1, 56))) for name in names}, "x": i / 8} for i in range(12_000)
    ]
    payloads = []
    for i, row in enumerate(rows):
        odd = rng.integers(4 + seed) if i % 701 == 700 else None
        row["count"] = [-1, 1 << 56][odd] if odd in (0, 1) else row["count"]
        stored = {name: floats(value) if name == "x" else ints(value) for name, value in row.items()}
        if odd == 2:
            stored = dict(reversed(stored.items()))
        if odd == 3:
            stored["other"] = ints(1)
        payloads.append(example(**stored))
        if odd == 4:  # Messages that are put end to end merge, and the last value counts.
            payloads[-1], row["a"] = payloads[-1] + example(a=ints(9)), 9
        if odd == 5:
            payloads[-1], row["a"] = example(b=stored.pop("a"), **stored), 3
    ds = rio.TFRecordDataset(write_payloads(tmp_path / "data", payloads), features)
    for size in (500, 12_000):
        expected = [{n: [row[n] for row in rows[at : at + size]] for n in names} for at in range(0, 12_000, size)]
        assert plain(list(ds.batch(size))) == expected


def test_steps_that_only_look_even_from_their_ends_are_not_taken_for_even(tmp_path):
    even = [[1.0] * 20] * 40
    uneven = [*even[:20], [2.0] * 19, [3.0] * 21, *even[:18]]
    payloads = [example(frames=[floats(*step) for step in steps]) for steps in (even, uneven)]
    assert len(payloads[0]) == len(payloads[1])
    path = write_payloads(tmp_path / "data", [payloads[0]] * 5 + [payloads[1]])
    ragged = rio.TFRecordDataset(path, {"frames": rio.Feature("float32", (None, None))}).batch(1).threads(0)
    assert plain(list(ragged)[5]["frames_step_length"]) == [list(map(len, uneven))]
    with pytest.raises(rio.SchemaError, match="record 5"):
        list(rio.TFRecordDataset(path, {"frames": rio.Feature("float32", (None, 20))}).batch(1).threads(0))


@pytest.mark.parametrize("side", ["left", "right"])
def test_long_values_are_copied_and_padded_at_any_alignment(tmp_path, side):
    rng = np.random.default_rng(0)
    sounds = [rng.integers(1, 256, size, np.uint8) for size in [*range(9000, 9070), 1023, 1024, 1025, 20_001]]
    payloads = (example(sound=strings(s.tobytes()), blob=strings(s.tobytes()), x=floats(*s[:-9])) for s in sounds)
    features = {"sound": rio.Feature("uint8", (None,), encoding="raw"), "x": rio.Feature("float32", (None,))}
    ds = rio.TFRecordDataset(write_payloads(tmp_path / "data", payloads), {**features, "blob": rio.Feature("bytes")})
    for batch in [*ds.batch(len(sounds), side=side), *ds.batch(len(sounds), side=side)]:
        assert batch["blob"] == [sound.tobytes() for sound in sounds]
        for name, rows in {"sound": sounds, "x": [sound[:-9] for sound in sounds]}.items():
            spare = [batch[name].shape[1] - len(row) for row in rows]
            expected = [np.pad(row, (n, 0) if side == "left" else (0, n)) for row, n in zip(rows, spare)]
            assert np.array_equal(batch[name], expected)


def test_a_batch_holds_no_values_but_its_own(tmp_path):
    _, ds = written(tmp_path / "data", 17)
    for batch in ds.batch(5):
        for name in FEATURES.keys() - {"blob"}:
            assert batch[name].untyped_storage().nbytes() == batch[name].nbytes
    spans = sorted((t.data_ptr(), t.nbytes) for b in list(ds.batch(5)) for k, t in b.items() if k != "blob")
    assert all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))


@mapped
@pytest.mark.parametrize("spare", [0, 1, 79])
def test_a_file_may_end_at_the_end_of_a_page(tmp_path, spare):
    payloads = (example(blob=strings(bytes(size)), ids=ints(1, 2)) for size in itertools.count(mmap.PAGESIZE // 2))
    payload = next(p for p in payloads if (len(framed([p])) + spare) % mmap.PAGESIZE == 0)
    ds = rio.TFRecordDataset(write_payloads(tmp_path / "data", [payload]))
    assert [plain(batch["ids"]) for batch in ds.batch(1).repeat(3).threads(0)] == [[[1, 2]]] * 3


@mapped
@pytest.mark.parametrize("change", ["valid", "ones", "zeros", "shifted", "cut"])
def test_a_file_that_is_written_between_locating_and_copying_gives_nothing(tmp_path, monkeypatch, change):
    path, locate = tmp_path / "data", decode.locate_in_maps
    _, ds = written(path, 17, 60)
    list(ds.batch(60))
    old = path.read_bytes()
    others = {"ones": b"\1" * len(old), "zeros": bytes(len(old)), "shifted": old[3:] + old[:3], "cut": old[:-1]}
    new = others.get(change) or framed(payload_of(values_of(i, 17, salt=1)) for i in range(60))
    assert len(new) == len(old) - (change == "cut")

    def locate_and_change(*arguments):
        located = locate(*arguments)
        with open(path, "r+b") as file:
            file.write(new)
            file.truncate()
        os.utime(path, (1, 1))
        return located

    monkeypatch.setattr(decode, "locate_in_maps", locate_and_change)
    decoder, source = decode.Decoder(FEATURES, list(FEATURES)), ds._pipeline.source
    assert decoder._in_place(source.index.reader.view(*source.index.ranges(np.arange(60)), 12, 4)) is None
    with pytest.raises(rio.CorruptRecordError, match="the file has changed"):
        list(ds.batch(60))


@mapped
@pytest.mark.parametrize("raw", [False, True])
def test_many_files_are_looked_at_once_a_second_and_in_each_pass(tmp_path, monkeypatch, raw):
    for file in range(300):
        write_payloads(tmp_path / f"{file:03}.tfrecord", [example(x=ints(file))] * 10)
    ds, clock, look, looked = (
        rio.TFRecordDataset(tmp_path, raw=raw).shuffle().batch(200).threads(0),
        [0],
        gather._look,
        [],
    )

    def counting(table, files, times, since, *rest):
        looked.extend(np.unique(files[times[files] <= since]))
        return look(table, files, times, since, *rest)

    def now():
        clock[0] += 1000
        return 10**12 + clock[0]

    monkeypatch.setattr(gather, "_look", counting)
    monkeypatch.setattr(gather, "time", type("Time", (), {"monotonic_ns": now}))
    list(ds)
    looked.clear()
    list(ds)
    assert (set(looked), max(np.bincount(looked))) == (set(range(300)), 2)
    items = iter(ds)
    next(items)
    for path in tmp_path.glob("*.tfrecord"):
        os.utime(path, (1, 1))
    clock[0] += 10**9
    with pytest.raises(rio.CorruptRecordError, match="the file has changed"):
        list(items)


@mapped
def test_a_rewrite_within_the_last_second_of_a_pass_raises_at_its_end(tmp_path, monkeypatch):
    path = write_payloads(tmp_path / "data", [example(x=ints(1))] * 1000)
    monkeypatch.setattr(gather, "_SECOND", 10**10)
    monkeypatch.setattr(gather, "_SPARE_LOOKS", 0.5)
    items = iter(rio.TFRecordDataset(path).batch(10).threads(0))
    list(itertools.islice(items, 20))
    write_payloads(path, [example(x=ints(2))] * 1000)
    os.utime(path, (1, 1))
    with pytest.raises(rio.CorruptRecordError, match="the file has changed"):
        list(items)
