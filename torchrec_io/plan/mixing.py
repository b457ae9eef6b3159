"""Mixing datasets by weight.

Each dataset is read round and round a fixed order of its own. A lap of the mix takes the next span of each, and
shuffles within it. So nothing comes again until its dataset is used up, also from one epoch to the next.

All lanes draw from the same dataset at the same time, in a round. What they have used of a span is then always its
first positions, and each lane stays with its own share of it.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..columns.column import offsets_of, owner
from .far import FarOrder, Grid, Members, Span, block_bytes
from .order import Draw, Layout, groups
from .permute import key_of, uniform
from .streams import StreamOrder

_ROUNDS_AT_ONCE = 1 << 14
_ENDLESS = 1 << 44  # Rounds.
_BLOCKS_PER_LANE = 16


@dataclass(frozen=True)
class Mix:
    """`by` is the feature that weights count, or None for records. `later` has the rest of a schedule."""

    weights: tuple[float, ...]
    num_records: int | None = None
    by: str | None = field(default=None, repr=False)
    later: tuple[tuple[float, tuple[float, ...]], ...] = field(default=(), repr=False)

    @property
    def key(self) -> str:
        return f"{key_of(self, *([self.by, self.later] if self.by or self.later else [])):x}"


def quotas(total: int, weights: Sequence[Fraction]) -> list[int]:
    """Exact shares of `total`, with the largest remainders rounded up."""
    whole = sum(weights)
    shares = [total * weight / whole for weight in weights]
    found = [int(share) for share in shares]
    for part in sorted(range(len(shares)), key=lambda i: found[i] - shares[i])[: total - sum(found)]:
        found[part] += 1
    return found


class _Piece(NamedTuple):
    """A span of one dataset, shuffled by `key` for some lanes. It has the dataset's draws up to `until`."""

    until: int
    key: int
    lanes: int
    span: Span

    @property
    def since(self) -> int:
        return self.until - (self.span.stop - self.span.start)


class _Start(NamedTuple):
    """Where a dataset stands: its next draw, how many it has given, and any piece that it is in the middle of."""

    cursor: int
    drawn: int = 0
    members: Members | None = None
    piece: _Piece | None = None


class _Stretch(NamedTuple):
    """The positions of a lap from `start` on under one set of weights, with each dataset's draws before and in it."""

    start: int
    before: list[int]
    quotas: list[int]


class Mixture:
    """`units` is what a record of each dataset counts for on average. `streams` has the order of those that are."""

    def __init__(
        self,
        mix: Mix,
        parts: Sequence[Layout],
        units: Sequence[float],
        streams: Sequence[StreamOrder | None],
        seed: int,
        window_bytes: int | None,
        laps: int | None,
    ) -> None:
        self._parts, self._streams, self._seed, self._laps = parts, streams, seed, laps
        self._units, self._firsts = list(map(Fraction, units)), offsets_of([part.count for part in parts])
        self.is_endless, self.has_schedule = any(streams), bool(mix.later)
        self.size = int(self._firsts[-1]) if mix.num_records is None else mix.num_records
        self._phases = [(key, self._shares(weights)) for key, weights in ((0, mix.weights), *mix.later)]
        self.most = [float(max(shares[part] for _, shares in self._phases)) for part in range(len(parts))]
        """Each dataset's largest share of the records."""
        sizes = [stream.record_size if stream else part.record_size for part, stream in zip(parts, streams)]
        self.record_size = math.fsum(size * most for size, most in zip(sizes, self.most)) / math.fsum(self.most)
        fits = not window_bytes or (not self.is_endless and sum(part.size for part in parts) <= window_bytes)
        self._window_bytes = None if fits else window_bytes
        self._byte_shares = [
            size * most / self.record_size / math.fsum(self.most) for size, most in zip(sizes, self.most)
        ]
        for stream, share in zip(streams, self._byte_shares):
            if stream:
                stream.narrow(share)
        self._orders = functools.lru_cache(4)(self._make_orders)
        self._stretches = functools.lru_cache(8)(self._lay_out)
        self._rounds = functools.lru_cache(8)(_interleave)

    def _shares(self, weights: Sequence[float]) -> list[Fraction]:
        for number, (weight, part, unit) in enumerate(zip(weights, self._parts, self._units)):
            if weight and not (part.count and unit):
                lack = "nothing to count" if part.count else "no records"
                raise ValueError(f"dataset {number} of the mix has weight {weight} but {lack}")
        found = [Fraction(weight) / unit if weight else Fraction(0) for weight, unit in zip(weights, self._units)]
        whole = sum(found)
        return [share / whole for share in found]

    def _make_orders(self, carried: str) -> list[FarOrder]:
        """The datasets divide the window among them. One that fits in its part is shuffled perfectly."""
        orders, starts = [], _parsed(carried)[1] if carried else [_Start(0)] * len(self._parts)
        for number, (part, share, start) in enumerate(zip(self._parts, self._byte_shares, starts)):
            whole = self._window_bytes or 0
            block = min(block_bytes(part.access, whole), whole // (2 * len(self._parts)))
            window = max(int(whole * share), 2 * block, 1) if whole else None
            options: dict[str, Any] = {"block_size": block, "blocks": _BLOCKS_PER_LANE, "members": start.members}
            key = key_of("members", self._seed, number)
            orders.append(FarOrder(part, window if window and window < part.size else None, key, **options))
        return orders

    def _usual(self, part: int) -> int:
        return min(self._parts[part].count, math.ceil(self.size * self.most[part]))

    def grids(self, draw: Draw) -> list[Grid | None]:
        orders = enumerate(self._orders(draw.carried))
        return [None if self._streams[part] else order.grid(draw.lanes, self._usual(part)) for part, order in orders]

    def passed(self, draw: Draw) -> tuple[int, int]:
        """The laps of this epoch, and the positions of the next, that came before the mix was changed."""
        (epoch, lap, position), _ = _parsed(draw.carried) if draw.carried else ((-1, 0, 0), None)
        return (lap, min(position, self.size)) if epoch == draw.epoch else (0, 0)

    def count(self, draw: Draw) -> int | None:
        lap, position = self.passed(draw)
        return None if self.is_endless else self.size - position if draw.lap == lap else self.size * (draw.lap > lap)

    def bounds(self, draw: Draw) -> list[int]:
        """The positions at which the weights change."""
        return [stretch.start for stretch in self._stretches(draw.agreed)[1][1:]]

    def _starts(self, draw: Draw) -> tuple[int, list[_Start]]:
        """A position, counted over all laps, and where the datasets stood there."""
        laps = self._laps or 0
        if draw.carried:
            (epoch, lap, position), starts = _parsed(draw.carried)
            if epoch == draw.epoch or (laps and epoch < draw.epoch):
                return (epoch * laps + lap) * self.size + min(position, self.size), starts
        shift = (draw.run + draw.twin + draw.turn + draw.epoch * (not laps)) * (laps or (1 << 20) + 1)
        steps = [1] * len(self._parts) if self.is_endless else quotas(self.size, self._phases[0][1])
        return 0, [_Start(0 if stream else shift * step) for step, stream in zip(steps, self._streams)]

    def _lay_out(self, draw: Draw) -> tuple[list[_Start], list[_Stretch]]:
        at, starts = self._starts(draw)
        unit = draw.lanes if self.is_endless else 1  # A stream's lanes are its own, so it takes whole rounds only.
        size = _ENDLESS * unit if self.is_endless else self.size
        first = max((draw.epoch * (self._laps or 0) + draw.lap) * size, at)
        last = first - first % size + size if self.count(draw) != 0 else first
        used = sum((start.drawn * each for start, each in zip(starts, self._units)), Fraction(0))
        before, stretches = [0] * len(starts), []
        for (_, shares), (until, _) in itertools.pairwise([*self._phases, (None, [])]):
            each = sum(share * unit for share, unit in zip(shares, self._units))
            stop = (
                last
                if until is None
                else min(at + max(math.ceil((Fraction(until) - used) / each / unit), 0) * unit, last)
            )
            used += (stop - at) * each
            while at < stop:
                laps = 0 if at % size else (min(stop, first) - at) // size
                count = min(stop - at, size - at % size)
                found = [quota * unit for quota in quotas(count // unit, shares)]
                if at >= first:
                    stretches.append(_Stretch(at - first, before, found))
                before = [earlier + quota * max(laps, 1) for earlier, quota in zip(before, found)]
                at += count * max(laps, 1)
        return starts, stretches or [_Stretch(0, before, [0] * len(starts))]

    def records(self, positions: np.ndarray, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        starts, stretches = self._stretches(draw.agreed)
        orders, out = self._orders(draw.carried), np.empty(len(positions), np.int64)
        for number, where in groups(owner(np.array([stretch.start for stretch in stretches]), positions)):
            stretch = stretches[number]
            parts, draws = self._draws(positions[where] - stretch.start, stretch, draw)
            found = np.empty(len(parts), np.int64)
            for part, own in groups(parts):
                if stream := self._streams[part]:
                    ids = stream.records(draws[own] + stretch.before[part], draw)[0]
                else:
                    ids = self._from_part(orders[part], part, starts[part], stretch, draws[own], draw)
                found[own] = self._firsts[part] + ids
            out[where] = found
        return out, positions

    def _draws(self, positions: np.ndarray, stretch: _Stretch, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        """The dataset at each position of a stretch, and which of its draws there that is.

        What does not fill a round comes last. A rank that has had a look of its own starts elsewhere in its share.
        """
        rounds, lanes = np.divmod(positions, draw.lanes)
        full, rest = np.divmod(np.array(stretch.quotas), draw.lanes)
        parts, draws = np.empty((2, len(positions)), np.int64)
        total, turned = int(full.sum()), self._turned(stretch, draw)
        sets = max(total // _ROUNDS_AT_ONCE, 1)
        for number, edge, where in _sets(rounds, full.tolist(), sets):
            if number == sets:
                places, bounds = positions[where] - total * draw.lanes, offsets_of(rest)
                parts[where] = owner(bounds, places)
                draws[where] = (full * draw.lanes - bounds[:-1])[parts[where]] + places
            else:
                labels, counts = self._rounds(tuple(full.tolist()), number, sets, draw.shared_key)
                own, count = labels[rounds[where] - edge], counts[rounds[where] - edge]
                count = (count + turned[own]) % full[own] if turned.any() else count
                parts[where], draws[where] = own, count * draw.lanes + lanes[where]
        return parts, draws

    def _turned(self, stretch: _Stretch, draw: Draw) -> np.ndarray:
        key = 0 if draw == draw.agreed else draw.own_key
        each = zip(stretch.quotas, self._streams)
        return np.array([0 if stream else key % max(quota // draw.lanes, 1) for quota, stream in each])

    def _piece(self, order: FarOrder, part: int, start: _Start, stretch: _Stretch, number: int, draw: Draw) -> _Piece:
        """The one that has this draw of a dataset in a stretch."""
        first, count = start.cursor + stretch.before[part], order.layout.count
        if start.piece and first + number < start.piece.until:
            return start.piece
        lap, cuts = (first + number) // count * count, _cuts(start, first, count)
        cell = bisect.bisect_right(cuts, (first + number) % count)
        since = max(first, lap + cuts[cell - 1], start.piece.until if start.piece else 0)
        until = min(first + stretch.quotas[part], lap + cuts[cell])
        span = order.span(since - lap, until - lap, draw.lanes, self._usual(part))
        return _Piece(until, key_of(draw.shared_key, part, since), draw.lanes, span)

    def _from_part(
        self, order: FarOrder, part: int, start: _Start, stretch: _Stretch, draws: np.ndarray, draw: Draw
    ) -> np.ndarray:
        first, count = start.cursor + stretch.before[part], order.layout.count
        laps, places = np.divmod(draws + first % count, count)
        pieces = 4 * laps + np.searchsorted(_cuts(start, first, count), places, "right")
        if start.piece:
            pieces[draws < max(start.piece.until - first, 0)] = 0
        ids = np.empty(len(draws), np.int64)
        for _, where in groups(pieces):
            piece = self._piece(order, part, start, stretch, int(draws[where][0]), draw)
            positions = draws[where] + (first - piece.since)
            ids[where] = order.ids(positions, Draw(piece.key, 0, 0, 0, piece.lanes), piece.span)
        return ids

    def carried(self, draw: Draw, position: int, places: Sequence[int | None]) -> str:
        """`Position.carried` after some positions of a lap, for a mix whose datasets had these `places` in this one."""
        starts, stretches = self._stretches(draw.agreed)
        stretch = stretches[int(owner(np.array([stretch.start for stretch in stretches]), position))]
        rounds, ahead = divmod(position - stretch.start, draw.lanes)
        full, rest = np.divmod(np.array(stretch.quotas), draw.lanes)
        total, sets = int(full.sum()), max(int(full.sum()) // _ROUNDS_AT_ONCE, 1)
        if rounds >= total:
            left = position - stretch.start - total * draw.lanes - offsets_of(rest)[:-1]
            used = full * draw.lanes + left.clip(0, rest)
        else:
            number, edge, _ = next(_sets(np.array([rounds]), full.tolist(), sets))
            labels = self._rounds(tuple(full.tolist()), number, sets, draw.shared_key)[0][: rounds - edge + 1]
            used = np.array([each * number // sets for each in full.tolist()]) + np.bincount(
                labels[:-1], None, len(full)
            )
            used = (used + self._turned(stretch, draw) * (used > 0)) * draw.lanes
            used[labels[-1]] += ahead and (ahead if draw == draw.agreed else full[labels[-1]] * draw.lanes)
            used = np.minimum(used, full * draw.lanes)
        found = []
        for part, (order, start, count) in enumerate(zip(self._orders(draw.carried), starts, used.tolist())):
            given = stretch.before[part] + count
            piece = (
                self._piece(order, part, start, stretch, count, draw) if count < stretch.quotas[part] else start.piece
            )
            piece = piece if piece and piece.since < start.cursor + given < piece.until else None
            found.append(_Start(start.cursor + given, start.drawn + given, order.members, piece))
        lap, before = self.passed(draw)
        at = draw.epoch, draw.lap, position + before * (lap == draw.lap)
        return json.dumps(
            [at, [_Start(0) if place is None else found[place] for place in places]], separators=(",", ":")
        )


def _cuts(start: _Start, first: int, count: int) -> list[int]:
    """Where a dataset's order is cut into pieces. Counted from the chain's first draw or from `first`, it is then used
    up before anything comes again.
    """
    return sorted({0, (start.cursor - start.drawn) % count, first % count, count})


@functools.lru_cache(8)
def _parsed(carried: str) -> tuple[tuple[int, int, int], list[_Start]]:
    at, starts = json.loads(carried)
    return tuple(at), [
        _Start(cursor, drawn, members and Members(*members), piece and _Piece(*piece[:3], Span(*piece[3])))  # type: ignore[call-arg]
        for cursor, drawn, members, piece in starts
    ]


def _sets(rounds: np.ndarray, counts: list[int], sets: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """The rounds are laid out in sets, each with every dataset's share. Gives the number and the first round of each
    set that has some of these, and which they are. Those past the last round are in one more.
    """

    def edge(number: int) -> int:
        return sum(count * number // sets for count in counts) if number <= sets else 1 << 62

    left = np.arange(len(rounds))
    while len(left):
        first = int(rounds[left].min())
        number = min(first * sets // max(sum(counts), 1), sets)
        while edge(number + 1) <= first:
            number += 1
        is_inside = rounds[left] < edge(number + 1)
        yield number, edge(number), left[is_inside]
        left = left[~is_inside]


def _interleave(counts: tuple[int, ...], number: int, sets: int, key: int) -> tuple[np.ndarray, np.ndarray]:
    """The dataset of each round of a set, and how many rounds it has had before. Each comes at even intervals."""
    firsts = np.array([count * number // sets for count in counts])
    sizes = np.array([count * (number + 1) // sets for count in counts]) - firsts
    labels = np.arange(len(counts)).repeat(sizes)
    within = np.arange(len(labels)) - offsets_of(sizes)[labels]
    jitter = uniform(key_of(key, number), 0, len(labels)) * 0.999
    order = ((within + jitter) / sizes[labels]).argsort(kind="stable")
    return labels[order], (firsts[labels] + within)[order]
