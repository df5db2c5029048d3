"""Encode a rendered conversation, and turn spans of its text into a mask.

There are no offsets to go by. The nth control token of the text is the nth of the ids, and the few
characters from there to the edge of a span are encoded alone.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizing.chat.controls import Controls, unescaped
from tokenmill.tokenizing.chat.errors import ChatError
from tokenmill.tokenizing.chat.spans import TextRange
from tokenmill.tokenizing.completion import find_boundary
from tokenmill.tokenizing.definition import hidden_name, unknown_id
from tokenmill.tokenizing.tokenizer import Tokenizer, hiding_backend

Ids = NDArray[np.int64]
Encoded = tuple[Ids, NDArray[np.bool_]]

_LONGEST_KEPT = 200  # characters; longer leads hold message text, and will not come again


class SpanEncoder:
    def __init__(self, tokenizer: Tokenizer, controls: Mapping[str, int]) -> None:
        self._tokenizer = tokenizer
        self._backend = hiding_backend(tokenizer, controls, match_special=True)
        names = {token: hidden_name(id_, tokenizer.salt) for token, id_ in controls.items()}
        self._hidden = {
            t: name for t, name in names.items() if self._backend.token_id(name) is not None
        }
        self.controls = Controls(self._hidden)
        self._is_control = np.zeros(tokenizer.info.vocab_size, np.bool_)
        self._is_control[[controls[token] for token in self._hidden]] = True
        self._unknown_id = unknown_id(tokenizer.parsed())
        self._unknown = next((t for t in self._hidden if controls[t] == self._unknown_id), None)
        self._kept_ids = lru_cache(maxsize=256)(self._ids)

    def encode(self, text: str, spans: Iterable[TextRange]) -> Encoded:
        """A token is in the mask if any of it lies in a span."""
        pieces = self.controls.pattern.split(text)
        bounds = list(accumulate(map(len, pieces)))
        tokens, starts, ends = pieces[1::2], bounds[:-1:2], bounds[1::2]
        pieces[1::2] = [self._hidden[token] for token in tokens]
        ids = self._ids("".join(pieces)).astype(np.int64)
        landmarks = self._landmarks(ids, tokens)

        def locate(position: int) -> tuple[int, bool]:
            last = bisect_right(starts, position - 1) - 1
            if last < 0:
                return self._boundary(text[:position], ids)
            if position <= ends[last]:
                return landmarks[last] + (position == ends[last]), position < ends[last]
            lead = pieces[2 * last + 1] + text[ends[last] : position]
            count, shared = self._boundary(lead, ids[landmarks[last] :])
            return landmarks[last] + count, shared

        mask = np.zeros(len(ids), np.bool_)
        for start, end in spans:
            mask[locate(start)[0] : sum(locate(end))] = True
        return ids, mask

    def _landmarks(self, ids: NDArray[np.int64], tokens: list[str]) -> list[int]:
        """The index among the ids of each control token that the template wrote."""
        found = self._is_control.take(ids).nonzero()[0]
        if len(found) != len(tokens) and self._unknown not in tokens:
            found = found[ids[found] != self._unknown_id]  # text produces this one too
        if len(found) != len(tokens):
            raise ChatError("the tokenizer finds other control tokens than the template wrote")
        indexes: list[int] = found.tolist()
        return indexes

    def _boundary(self, lead: str, ids: NDArray[np.int64]) -> tuple[int, bool]:
        alone = self._kept_ids(lead) if len(lead) <= _LONGEST_KEPT else self._ids(lead)
        if alone.tolist() == ids[: len(alone)].tolist():
            return len(alone), False
        return find_boundary(self._tokenizer, self._backend, alone, ids)

    def _ids(self, text: str) -> NDArray[Any]:
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError:
                raise ChatError("the conversation holds half of a surrogate pair") from None
        return self._backend.encode([unescaped(text)])[0]
