"""Going on from a saved position after the batch size or a mix has been changed."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from ..plan.items import Records
from ..plan.mixing import Mix
from ..plan.position import Position
from ..plan.state import Saved, differences, from_state, to_state
from ..plan.steps import Share
from ..plan.windowed import Chunks, Windowed
from ..sources.combined import Concatenated
from .pipeline import Pipeline

_BATCHING = {"batch_size", "drop_last", "tail"}
_MIXING = {"mix", "num_records", "fingerprint", "shuffled_by_file", "access"}
_MOST_PASSED_OVER = 0.01  # Of a lap.


def state_of(pipeline: Pipeline, saved: Saved) -> dict[str, Any]:
    state, mix = to_state(saved, pipeline.identity), pipeline.settings.mix
    if mix and not pipeline.settings.streams:
        schedule = [[key, list(weights)] for key, weights in ((0, mix.weights), *mix.later)]
        state["mix"] = {"weights": schedule, "num_records": mix.num_records, "by": mix.by, "of": _names(pipeline)}
    return state


def _names(pipeline: Pipeline) -> list[str]:
    return [part.fingerprint[:8] for part in pipeline.parts]


def saved_in(pipeline: Pipeline, state: Mapping[str, Any], strict: bool) -> Saved:
    """The position of a state, for this dataset."""
    then = state.get("dataset") if isinstance(state, Mapping) else None
    if strict or not isinstance(then, Mapping):
        return from_state(state, pipeline.identity)
    saved, changed = from_state(state, then), differences(then, pipeline.identity)
    for name in ("access", "other_seeds") if saved.position.earlier else ():
        changed.pop(name, None)
    if not changed:
        return saved
    is_mix = bool(then.get("mix") and pipeline.settings.mix)
    for name in sorted(changed.keys() - _BATCHING - (_MIXING if is_mix else set())):
        _refuse(
            f"{name} was {changed[name][0]!r} and is now {changed[name][1]!r}", "only batch sizes and mixes may change"
        )
    if saved.worker or saved.others:
        _refuse(f"{', '.join(changed)} changed", "the state is one worker's, or a rank had looked at the data alone")

    batching = {name: then[name] for name in ("batch_size", "drop_last")}
    old = replace(pipeline, settings=replace(pipeline.settings, **batching), tail=then["tail"])
    at = saved.position.next_epoch() if saved.finished else saved.position
    if changed.keys() & _MIXING:
        return Saved(_in_new_mix(pipeline, old, state, at))
    return Saved(old.plan.settled(at, old.tail) if at.world else at)


def _in_new_mix(pipeline: Pipeline, old: Pipeline, state: Mapping[str, Any], at: Position) -> Position:
    if pipeline.settings.streams or "mix" not in state:
        _refuse("the mix has changed", "the state is a stream's, or of the first release")
    if at.earlier or at.deals:
        _refuse("the mix has changed", "this epoch was begun by the first release, or on another number of ranks")
    then, names = state["mix"], _names(pipeline)
    places: list[int | None] = [None] * len(names)
    for number, name in enumerate(then["of"]):
        found = next((i for i, own in enumerate(names) if own == name and places[i] is None), None)
        if found is None:
            _refuse(f"dataset {number} of the mix is gone or has changed", "keep it in the mix, with a weight of 0")
        places[found] = number
    parts = tuple(pipeline.parts[places.index(number)] for number in range(len(then["of"])))
    (_, weights), *later = ((key, tuple(weights)) for key, weights in then["weights"])
    mix = Mix(weights, then["num_records"], then["by"], tuple(later))
    plan = replace(old, source=Concatenated(*parts), parts=parts, settings=replace(old.settings, mix=mix)).plan

    at = plan.settled(at, old.tail) if at.world else plan.rebase(at, Share())
    items, mixture, lap, position = plan.items(at), plan.mixture, at.lap, at.origin
    assert mixture
    if isinstance(items, Records):
        lap, position = items.lap_of(at, at.origin)
    draw = plan.settings.draw(at)._replace(lap=lap)
    if isinstance(items, Windowed):
        position, lost = items.records_begun(at, at.origin)
        if lost > mixture.size or (lost > _MOST_PASSED_OVER * mixture.size and not isinstance(items, Chunks)):
            cause = (
                f"its rows or batches are laid out ahead, and {min(lost, mixture.size)} records would be passed over"
            )
            _refuse("the mix has changed", f"{cause}. Change it at the end of an epoch, or use a schedule or chunk()")
        if lost:
            warnings.warn(f"the new mix passes over about {lost} records that were laid out ahead", stacklevel=4)
    position = min(position, mixture.count(draw) or 0)
    begun = replace(at.beginning(), lap=at.lap, carried=mixture.carried(draw, position, places))
    return replace(begun, lanes=at.world, world=at.world) if position or lap else begun


def _refuse(change: str, cause: str) -> NoReturn:
    raise ValueError(f"the state cannot be resumed even with strict=False: {change}, and {cause}")
