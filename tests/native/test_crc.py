"""Payloads on both sides of the sizes at which the `crc32c` package takes over from our kernels."""

import numpy as np
import pytest
from support import framed

import torchrec_io as rio


def test_every_short_size_has_the_crc_that_the_format_gives(tmp_path):
    payloads, path = [np.random.default_rng(size).bytes(size) for size in range(400)], tmp_path / "x.tfrecord"
    with rio.TFRecordWriter(path) as writer:
        writer.write_batch(payloads)
    assert path.read_bytes() == framed(payloads)


@pytest.mark.parametrize("size", [0, 255, 256, 5000, 40_000, (1 << 20) + 1])
def test_crcs_are_written_and_checked_at_any_size(tmp_path, size):
    payloads, path = [np.random.default_rng(i).bytes(size + i) for i in range(3)], tmp_path / "x.tfrecord"
    with rio.TFRecordWriter(path) as writer:
        writer.write_batch(payloads)
    data = bytearray(path.read_bytes())
    assert data == framed(payloads)
    assert [record["record"] for record in rio.TFRecordDataset(path, raw=True)] == payloads
    data[-5] ^= 1
    (tmp_path / "damaged.tfrecord").write_bytes(data)
    with pytest.raises(rio.CorruptRecordError, match=r"record 2, .*payload does not match its CRC"):
        list(rio.TFRecordDataset(tmp_path / "damaged.tfrecord", raw=True))
