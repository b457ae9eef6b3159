"""Saved positions. The format is stored by users, so it changes only with a new version and a migration."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from .position import Position

VERSION = 2
_TEXTS = ("deals", "carried", "marks")
_NEW_IN_2 = {**dict.fromkeys(("run", "twin", "skip", "lead", "owner"), 0), **dict.fromkeys(_TEXTS, ""), "earlier": 1}


class Saved(NamedTuple):
    """A position; `finished` if the pass was seen to end, and the (id, count) of the worker whose position it is.

    `others` has the `Position.order` of each rank that differs in it.
    """

    position: Position
    finished: bool = False
    worker: tuple[int, int] | None = None
    others: Mapping[int, Sequence[int]] = {}


def to_state(saved: Saved, identity: Mapping[str, Any]) -> dict[str, Any]:
    """`identity` is all that must be the same for the position to mean the same records."""
    return {
        "version": VERSION,
        **asdict(saved.position),
        "finished": saved.finished,
        "worker": list(saved.worker) if saved.worker else None,
        "others": [[rank, *order] for rank, order in saved.others.items()],
        "dataset": dict(identity),
    }


def from_state(state: Mapping[str, Any], identity: Mapping[str, Any]) -> Saved:
    names = [field.name for field in fields(Position)]
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not a state from torchrec_io's state_dict()")
    if state["version"] == 1:  # Its order took no notice of any seed but the last.
        state, identity = (
            {**state, **_NEW_IN_2},
            {k: v for k, v in identity.items() if k not in ("other_seeds", "access")},
        )
    elif state["version"] != VERSION:
        raise ValueError(f"the state has version {state['version']!r}, and this release reads up to version {VERSION}")
    elif state.get("earlier") and isinstance(state.get("dataset"), Mapping):
        identity = {**identity, "access": state["dataset"].get("access")}
    broken = [name for name in names if name not in _TEXTS and (type(state.get(name)) is not int or state[name] < 0)]
    broken += [name for name in _TEXTS if type(state.get(name)) is not str]
    broken += [
        name for name, kind in (("dataset", Mapping), ("finished", bool)) if not isinstance(state.get(name), kind)
    ]
    if not broken and (state["step"] or state["origin"]) and not (state["lanes"] and state["world"]):
        broken = ["lanes", "world"]
    if broken:
        raise ValueError(f"the state is damaged: {', '.join(broken)} is missing or invalid")
    if changed := differences(state["dataset"], identity):
        told = "; ".join(f"{name} was {then!r} and is now {now!r}" for name, (then, now) in changed.items())
        raise ValueError(f"the state was saved from other data or settings: {told}")
    worker = state.get("worker")
    others = {rank: order for rank, *order in state.get("others", ())}
    return Saved(
        Position(*(state[name] for name in names)), state["finished"], tuple(worker) if worker else None, others
    )


def differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Both values of each entry in which two identities differ, whether or not they have been through JSON."""
    one, other = json.loads(json.dumps([dict(one), dict(other)]))
    return {name: (one.get(name), other.get(name)) for name in {**other, **one} if one.get(name) != other.get(name)}
