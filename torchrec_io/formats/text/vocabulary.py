"""`Vocabulary`: tokens to ids and back."""

from __future__ import annotations

import collections
import itertools
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from ..._support.arguments import whole_number
from ...columns.column import to_records
from ...errors import Place, RecordError
from ...features import as_names
from ...sources.base import Source
from ...storage.atomic import PendingFiles
from ...storage.paths import Files
from .lines import TextLineSource

if TYPE_CHECKING:
    from ...dataset import IndexedDataset

SPECIALS = ("<pad>", "<unk>", "<s>", "</s>")
_USUAL = {"default": ("<unk>", "[UNK]", "<UNK>"), "bos": ("<s>", "<bos>", "[CLS]"), "eos": ("</s>", "<eos>", "[SEP]")}
_COUNTED = re.compile(r"(.+?)[ \t,;]+-?\d+(?:\.\d+)?(?:e[-+]?\d+)?\s*")


class Vocabulary:
    """Tokens, each with its position as its id.

    Args:
        default: the id or the token that stands for unknown tokens. By default `<unk>`, `[UNK]` or `<UNK>` if there
            is one; without any, an unknown token raises `KeyError`.

    Example:
        >>> rio.Vocabulary(["<unk>", "<s>", "hello"]).encode("hello you", bos=True)
        array([1, 2, 0])
    """

    def __init__(self, tokens: Iterable[str], default: int | str | None = None) -> None:
        if isinstance(tokens, str | os.PathLike | set | frozenset):
            raise TypeError("Vocabulary takes a list of tokens; for a path, use Vocabulary.from_file")
        self.tokens = tuple(tokens)
        self._ids: dict[str, int] = {}
        for number, token in enumerate(self.tokens):
            if not isinstance(token, str):
                raise TypeError(f"tokens must be str, not {token!r}")
            if self._ids.setdefault(token, number) != number:
                raise ValueError(f"the token {token!r} has two ids, {self._ids[token]} and {number}")
        self.default = self._usual("default") if default is None else self._id_of(default, "default")

    @classmethod
    def from_file(
        cls,
        path: Files,
        default: int | str | None = None,
        *,
        counts: bool = False,
        verbatim: bool = False,
        encoding: str = "utf-8",
        storage_options: Mapping[str, Any] | None = None,
    ) -> Vocabulary:
        """One token a line, with its line's number from 0 as its id. An empty line or a repeated token raises.

        Args:
            counts: each line ends in a count or score, as in fairseq's and SentencePiece's files, which is dropped.
            verbatim: each line is a token as it stands, with any spaces around it and any number at its end.
        """
        source = TextLineSource(path, encoding=encoding, storage_options=storage_options)
        lines = source.read(np.arange(len(source)))["text"].rows() if len(source) else []
        while lines and (not lines[-1] or (not verbatim and re.fullmatch("  +", lines[-1]))):
            lines.pop()
        if not lines:
            raise RecordError("the vocabulary has no tokens", Place(source.files[0].path))
        if not (counts or verbatim) and len(lines) > 1 and all(map(_COUNTED.fullmatch, lines[1:])):
            cause = (
                "the lines end in numbers; pass counts=True to drop those, or verbatim=True if they are in the tokens"
            )
            raise RecordError(cause, source.place(1))
        ids: dict[str, int] = {}
        for number, line in enumerate(lines):
            counted = _COUNTED.fullmatch(line) if counts else None
            if not line:
                raise RecordError("the line is empty, which leaves the ids after it in doubt", source.place(number))
            if counts and not counted:
                raise RecordError("the line does not end in a count", source.place(number))
            token = counted[1] if counted else line if verbatim else line.strip(" \t") or line
            if ids.setdefault(token, number) != number:
                hint = "; pass verbatim=True if spaces tell them apart" * (line != lines[ids[token]] and not counts)
                raise RecordError(f"the token {token!r} is on line {ids[token] + 1} too{hint}", source.place(number))
        return cls(ids, default)

    @classmethod
    def from_dataset(
        cls,
        dataset: Iterable[str | bytes | Iterable[str] | Mapping[str, Any]] | IndexedDataset,
        feature: str | Iterable[str] = "text",
        *,
        specials: Iterable[str] = SPECIALS,
        min_count: int = 1,
        max_size: int | None = None,
        tokenize: Callable[[str], Iterable[str]] = str.split,
        default: int | str | None = None,
    ) -> Vocabulary:
        """`specials`, and then the tokens of one or more features, commonest first and else in sorted order.

        All records are counted, on every rank, so all ranks get the same ids. A value that is a list is taken as
        tokens. `dataset` may also be any iterable of strings or records. `max_size` includes the specials.
        """
        texts = (_tokens(value, tokenize) for value in _values(dataset, as_names(feature)))
        counted = collections.Counter(itertools.chain.from_iterable(texts))
        first = dict.fromkeys(as_names(specials))
        common = sorted(token for token, count in counted.items() if count >= min_count and token not in first)
        common.sort(key=counted.__getitem__, reverse=True)
        size = None if max_size is None else whole_number(max_size, "max_size", len(first))
        return cls([*first, *common][:size], default)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one token a line, as UTF-8. `from_file(path, verbatim=True)` gives any such file back exactly."""
        for number, token in enumerate(self.tokens):
            if not token or "\n" in token or token.endswith("\r") or (not number and token.startswith("\ufeff")):
                raise ValueError(f"the token {token!r} cannot be stored as a line")
        with PendingFiles([os.fspath(path)], overwrite) as file:
            file.write("".join(f"{token}\n" for token in self.tokens).encode())

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[str]:
        return iter(self.tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._ids

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self)} tokens, starting {list(self.tokens[:5])}, default={self.default}>"

    def __getitem__(self, token: str) -> int:
        """A token's id."""
        if not isinstance(token, str):
            raise TypeError(f"a token is a str, not {token!r}; for the token of an id, use .token(id)")
        return self._look_up([token])[0]

    def token(self, number: SupportsIndex) -> str:
        """An id's token."""
        if not 0 <= operator.index(number) < len(self):
            raise IndexError(f"the id {number} is outside the vocabulary of {len(self)} tokens")
        return self.tokens[number]

    def encode(
        self, text: str | Iterable[str], bos: bool | int | str | None = None, eos: bool | int | str | None = None
    ) -> np.ndarray:
        """The int64 ids of a text that is split at white space, or of a list of tokens.

        `bos` and `eos` go before and after. Each is a token, an id, or True for the usual one, such as `<s>`.
        """
        ids = self._look_up(_tokens(text, str.split))
        if bos is not None and bos is not False:
            ids.insert(0, self._id_of(bos, "bos"))
        if eos is not None and eos is not False:
            ids.append(self._id_of(eos, "eos"))
        return np.array(ids, np.int64)

    def decode(self, ids: Iterable[SupportsIndex]) -> list[str]:
        """The tokens of a list, array or tensor of ids."""
        return [self.token(number) for number in (ids.tolist() if hasattr(ids, "tolist") else ids)]

    def _look_up(self, tokens: Iterable[str]) -> list[Any]:
        if self.default is not None:
            return list(map(self._ids.get, tokens, itertools.repeat(self.default)))
        try:
            return list(map(self._ids.__getitem__, tokens))
        except KeyError as error:
            raise KeyError(f"{error} is not in the vocabulary, which has no default for unknown tokens") from None

    def _usual(self, role: str) -> int | None:
        return next((self._ids[token] for token in _USUAL[role] if token in self._ids), None)

    def _id_of(self, given: bool | int | str, role: str) -> int:
        if given is not True and not isinstance(given, str):
            return whole_number(given, role, None)
        found = self._ids.get(given) if isinstance(given, str) else self._usual(role)
        if found is None:
            raise KeyError(f"{role} is {given!r}, but the vocabulary has no {_USUAL[role] if given is True else given}")
        return found


def _tokens(value: Any, tokenize: Callable[[str], Iterable[str]]) -> Iterable[str]:
    """Bytes, as TFRecord files hold text, are taken as UTF-8."""
    if isinstance(value, str | bytes):
        return tokenize(value if isinstance(value, str) else value.decode())
    tokens = [token.decode() if isinstance(token, bytes) else token for token in value]
    for token in tokens:
        if not isinstance(token, str):
            raise TypeError(f"tokens must be str, not {token!r}")
    return tokens


def _values(dataset: Any, names: tuple[str, ...]) -> Iterator[Any]:
    """The values of some features. Iterating one of our datasets would give this rank's share only."""
    if isinstance(dataset, str | os.PathLike):
        raise TypeError("from_dataset takes a dataset; for a text file, pass TextLineDataset(path)")
    source = getattr(dataset, "source", None)
    if isinstance(source, Source):
        wanted = names if source.features else None  # A map may give bare strings.
        source.check_names(wanted or ())
        blocks = (to_records(source.read(ids, wanted)) for ids in source.blocks("Counting tokens"))
        dataset = itertools.chain.from_iterable(blocks)
    for item in dataset:
        yield from [item[name] for name in names] if isinstance(item, Mapping) else [item]
