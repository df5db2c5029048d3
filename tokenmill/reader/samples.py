"""Cut a dataset into samples, and read a stretch of neighbouring ones at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.reader.order import Size
from tokenmill.shards.dataset import Shards, overlaps
from tokenmill.shards.layout import Array


@dataclass(frozen=True, slots=True)
class Stretch:
    """Verified samples, mapped or in memory."""

    tokens: memoryview
    bounds: Sequence[int]  # each sample's first token, then the end of the last
    document_starts: Sequence[int] | None  # a list, as rows search it one at a time


@dataclass(frozen=True)
class Windows:
    """Equal windows over the run of all tokens. They cross the ends of documents and of chunks."""

    shards: Shards
    length: int
    keep_partial: bool
    with_documents: bool
    dtype: np.dtype[Any]

    @property
    def size(self) -> Size:
        tokens = self.shards.tokens
        if self.keep_partial:
            return Size(-(-tokens // self.length), tokens)
        return Size(tokens // self.length, tokens - tokens % self.length)

    def read(self, start: int, stop: int) -> Stretch:
        first, end = start * self.length, min(stop * self.length, self.shards.tokens)
        tokens, starts, offset = [], [], 0
        for number, low, high in overlaps(self.shards.token_bounds, first, end):
            chunk = self.shards.chunk(number)
            tokens.append(chunk.read("tokens", low, high))
            if self.with_documents:
                starts.append(chunk.document_starts(low, high) + (offset - low))
            offset += high - low
        bounds = [*range(0, offset, self.length), offset]
        view = joined(tokens).astype(self.dtype, copy=False).data
        return Stretch(view, bounds, joined(starts).tolist() if starts else None)


def joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
