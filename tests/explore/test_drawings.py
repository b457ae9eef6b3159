"""The drawings show what datasets really yield."""

import pytest
from support import numbered, steps_of

from torchrec_io.explore import draw_batch, draw_plan
from torchrec_io.explore.drawings import planned_steps


def bars(figure):
    """The start and length of each bar of each row, after the grey one."""
    rows = [[path.get_extents() for path in row.get_paths()[1:]] for row in figure.axes[0].collections]
    return [[(box.x0, box.width) for box in row] for row in rows]


def test_a_padded_batch(tmp_path):
    batch = next(iter(numbered(tmp_path, 9).rename({"x": "$\\x$"}).batch(4)))
    lengths, width = batch["$\\x$_length"].tolist(), batch["$\\x$"].shape[1]
    figure = draw_batch(batch)
    assert bars(figure) == [[(0, n)] for n in lengths]
    assert f"{1 - sum(lengths) / 4 / width:.1%} padding" in figure.axes[0].get_title("left")
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert bars(draw_batch(batch, side="left")) == [[(width - n, n)] for n in lengths]
    with pytest.raises(ValueError, match="needs a padded feature"):
        draw_batch(batch, "id")


def test_a_packed_batch(tmp_path):
    batch = next(iter(numbered(tmp_path, 30).pack("x", 40).batch(3)))
    rows = bars(draw_batch(batch))
    assert [len(row) for row in rows] == batch["id_length"].tolist()
    assert [sum(row[-1]) for row in rows] == batch["x_length"].tolist()


@pytest.mark.parametrize(
    "finish",
    [
        lambda ds: ds,
        lambda ds: ds.shuffle(seed=2).batch(4),
        lambda ds: ds.shuffle().batch(max_tokens=60, by="x"),
        lambda ds: ds.shuffle().pack("x", 40).batch(2),
    ],
)
@pytest.mark.filterwarnings("ignore:.*repeat")
def test_a_plan_is_what_the_ranks_get(tmp_path, finish):
    ds = finish(numbered(tmp_path, [31, 4]))
    ranks = [ds.shard(rank, 3) for rank in range(3)]
    for rank in ranks:
        rank.set_epoch(5)
    assert planned_steps(ds, 3, 5) == ([steps_of(rank) for rank in ranks], True)


def test_a_long_plan_shows_its_start_and_marks_repeats(tmp_path):
    axes = draw_plan(numbered(tmp_path, 30).repeat().batch(8), num_workers=2).axes[0]
    assert [int(text.get_text()) for text in axes.texts] == [*range(30), *range(10)]
    assert [text.get_color() != "black" for text in axes.texts] == [False] * 30 + [True] * 10
    assert "first steps" in axes.get_title("left")
