"""The labels of a causal language model, from tokens and whatever marks a prompt among them."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

import numpy as np

from ..errors import RowError, unknown_feature
from .column import Column, Columns, owner, ranges, side_name
from .packing import Packing, Part, Rows, as_sequences

IGNORED = -100
MODEL_ROWS = ("input_ids", "labels", "position_ids")

_LENGTHS = ("prompt_length", "prompt_len")
_KNOWN = ("labels", "completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "prompt_mask", *_LENGTHS)
_ATTENTION = "attention_mask"
_LIKE_A_MASK = re.compile(r"mask|label|loss|(prompt|prefix|completion|response).*(len|start)", re.IGNORECASE)
_HARMLESS = (_ATTENTION, "special_tokens_mask", "token_type_ids", "position_ids")


def names_to_read(names: Collection[str], packing: Packing) -> list[str]:
    """The features that `labelled` looks at."""
    wanted = {*packing.names, *(packing.masks or ()), _ATTENTION}
    return [name for name in names if name.removesuffix("_present") in wanted or _LIKE_A_MASK.search(name)]


def labelled(columns: Columns, packing: Packing) -> Columns:
    """The `input_ids` and `labels` of whole records. Raises `RowError`."""
    name = packing.names[0]
    tokens = as_sequences(columns[name], name)
    if tokens.values.ndim != 1 or (tokens.values.dtype.kind not in "iu" and len(tokens.values)):
        raise RowError(0, "must be a list of whole numbers, the tokens, for labels=True", name)
    ids = labels = tokens.values.astype(np.int64, copy=False)
    for name in _masks(columns, tokens, packing):
        if name in _LENGTHS:
            labels = labels.copy()
            labels[_prompts(columns, name, tokens)] = IGNORED
            continue
        values, places = _for_each_token(columns, name, tokens)
        if name == _ATTENTION and values.all():
            continue
        labels = labels.copy()
        if name == "labels":
            _refuse_shifted(values, places, tokens, name)
            labels[places] = np.where((values < 0) | (labels[places] == IGNORED), IGNORED, values)
            continue
        if (odd := (values != 0) & (values != 1)).any():
            cause = f"has the value {values[odd.argmax()]}, but a mask holds only 0 and 1; name tokens 'labels'"
            raise RowError(owner(tokens.offsets[0], places[odd.argmax()]), cause, name)
        if name == _ATTENTION:
            _refuse_left_padding(values, places, tokens)
        labels[places[values == (name == "prompt_mask")]] = IGNORED
    return {"input_ids": Column(ids, tokens.offsets), "labels": Column(labels, tokens.offsets)}


def model_rows(parts: Sequence[Part], layout: Rows, packing: Packing, pad_value: float) -> dict[str, np.ndarray]:
    """The rows of `labelled` records. A piece's first token is no label, since nothing of its own precedes it."""
    try:
        ids, labels = layout.joined(parts, "input_ids", pad_value), layout.joined(parts, "labels", IGNORED)
    except RowError as error:
        raise RowError(error.row, error.cause, packing.names[0]) from None
    if packing.eos is not None:
        ends = layout.ends()
        ids.put(ends, packing.eos)
        labels.put(ends[labels.take(ends) != IGNORED], packing.eos)
    labels.put(layout.starts, IGNORED)
    return dict(zip(MODEL_ROWS, (ids, labels, layout.counted(1))))


def _masks(columns: Columns, tokens: Column, packing: Packing) -> list[str]:
    others = [name for name in columns if name != packing.names[0]]
    padding = [_ATTENTION] * (_ATTENTION in others)
    if packing.masks is not None:
        for name in packing.masks:
            if name not in columns:
                raise unknown_feature(name, columns)
        return [*packing.masks, *padding]
    known = [name for name in others if name in _KNOWN and (name != "labels" or _has_lists(columns[name]))]
    for name in others:
        if name in _KNOWN or name in _HARMLESS or name.endswith("_present"):
            continue
        found = _LIKE_A_MASK.search(name)
        if name in packing.names or (found and (found[1] or _is_as_long(columns[name], tokens))):
            cause = f"may mark the tokens to learn. If it is true for those, pass mask={[*known, name]}"
            raise RowError(
                0, f"{cause}; if it is a prompt's length, name it 'prompt_length'; or else pass mask={known}", name
            )
    return [*known, *padding]


def _has_lists(column: Column) -> bool:
    return bool(column.offsets) or np.ndim(column.values[0]) > 0


def _is_as_long(column: Column, tokens: Column) -> bool:
    """Whether it has a value for each token, in all the records in which it has any."""
    if not _has_lists(column):
        return False
    lengths = column.lengths()
    return bool(lengths.any() and ((lengths == tokens.lengths()) | (lengths == 0)).all())


def _present(columns: Columns, name: str) -> np.ndarray:
    """A record that lacks a mask, as in a mix with plain text, has no prompt."""
    if (flags := columns.get(side_name(name, "present", ()))) is not None:
        return flags.values.astype(bool)
    present = columns[name].present
    return np.ones(len(columns[name]), bool) if present is None else present


def _for_each_token(columns: Columns, name: str, tokens: Column) -> tuple[np.ndarray, np.ndarray]:
    """A mask's values, and the place of each among the tokens."""
    rows = np.flatnonzero(_present(columns, name))
    if not _has_lists(columns[name]):
        raise RowError(0, "is a single value, but a mask has one for each token; see `mask` of pack()", name)
    column = as_sequences(columns[name], name)
    column, lengths = column if len(rows) == len(column) else column.take(rows), tokens.lengths()[rows]
    if (wrong := (column.lengths() != lengths) | (column.values.ndim != 1)).any():
        i = wrong.argmax()
        shape = (int(column.lengths()[i]), *column.values.shape[1:])
        raise RowError(
            rows[i], f"has the shape {shape}, but a mask has one value for each of {lengths[i]} tokens", name
        )
    return column.values, ranges(tokens.offsets[0][rows], lengths)[0]


def _prompts(columns: Columns, name: str, tokens: Column) -> np.ndarray:
    """The places of the first tokens of each record, as many as a feature says."""
    lengths = np.array(columns[name].values.tolist())
    if lengths.dtype.kind not in "iu" or lengths.size != len(tokens):
        raise RowError(0, "must be one whole number for each record", name)
    lengths = lengths.reshape(-1) * _present(columns, name)
    if lengths.min() < 0:
        raise RowError(lengths.argmin(), f"is {lengths.min()}, which is no length", name)
    return ranges(tokens.offsets[0][:-1], np.minimum(lengths, tokens.lengths()))[0]


def _refuse_shifted(values: np.ndarray, places: np.ndarray, tokens: Column, name: str) -> None:
    """Other labels than the tokens are the user's choice, but the next tokens would be shifted twice."""
    differs = (values >= 0) & (values != tokens.values[places])
    if not differs.any():
        return
    rows = owner(tokens.offsets[0], places)
    counts = (values >= 0) & (places + 1 < tokens.offsets[0][rows + 1])
    is_next = values == tokens.values.take(places + 1, mode="clip")
    agree, disagree = (
        np.bincount(rows[counts & some], minlength=len(tokens)) for some in (is_next & differs, ~is_next)
    )
    if (shifted := (agree > 3) & (disagree == 0)).any():
        cause = (
            "holds each token's successor, but the model shifts labels itself; store them unshifted, or pass mask=[]"
        )
        raise RowError(shifted.argmax(), cause, name)


def _refuse_left_padding(values: np.ndarray, places: np.ndarray, tokens: Column) -> None:
    rises = places[1:][values[1:] > values[:-1]]
    if len(inner := np.setdiff1d(rises, tokens.offsets[0])):
        cause = "marks padding before a token, which packed rows cannot hide; tokenize without padding"
        raise RowError(owner(tokens.offsets[0], inner[0]), cause, _ATTENTION)
