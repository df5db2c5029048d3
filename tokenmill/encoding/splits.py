"""Assign examples to splits by a seeded hash of their content.

So equal examples share a split, whatever their place, their source or the tokenizer.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import isclose
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tokenmill.batch import KEPT, SPLIT, Batch
from tokenmill.cells import TEXT
from tokenmill.encoding.chat import ChatError
from tokenmill.encoding.chat.messages import read_messages
from tokenmill.encoding.examples import TEMPLATE_KEYS
from tokenmill.errors import UsageError
from tokenmill.ragged import Ragged

_EXAMPLE_COLUMNS = (*TEMPLATE_KEYS, "messages", "input_ids")


@dataclass(frozen=True)
class Splitter:
    names: tuple[str, ...]
    ends: tuple[float, ...]  # of each split's share, cumulative
    seed: int

    @classmethod
    def create(cls, shares: Mapping[str, float], seed: int) -> "Splitter":
        names = sorted(shares)
        if not isclose(sum(shares.values()), 1, abs_tol=1e-6) or min(shares.values()) <= 0:
            raise UsageError(
                f"The shares of a split must be above 0 and add up to 1: {dict(shares)}."
            )
        for name in names:
            if not name or name[0] == "." or "/" in name or not name.isprintable():
                raise UsageError(f"The split name {name!r} is not a plain folder name.")
        return cls(tuple(names), tuple(accumulate(shares[name] for name in names)), seed % 2**64)

    def apply(self, batch: Batch) -> Batch:
        present = batch.rows.schema.names
        names = [name for name in _EXAMPLE_COLUMNS if name in present]
        hashes = [self.seed] * len(batch)
        for name in names or sorted(name for name in present if name.startswith(KEPT)):
            cells = (
                map(_chat_bytes, batch.values(name))
                if name == "messages"
                else _cell_bytes(batch.rows[name])
            )
            hashes = list(map(xxhash.xxh3_64_intdigest, cells, hashes))
        draws = np.array(hashes, np.uint64) / 2.0**64
        numbers = np.searchsorted(self.ends[:-1], draws, side="right").astype(np.int32)
        return replace(batch.with_column(SPLIT, pa.array(numbers)), splits=self.names)


def _chat_bytes(messages: Any) -> bytes:
    """The same for every way of writing one conversation."""
    with suppress(ChatError, RecursionError):  # Tokenize reports those
        messages = read_messages(messages)
    return json.dumps(messages, sort_keys=True, default=str).encode()


def _cell_bytes(column: pa.Array) -> Iterator[Any]:
    """Views, in a form that does not depend on the file's own types."""
    if pa.types.is_nested(column.type):
        ids = Ragged.of_column(column)
        data, bounds = ids.values.astype("<i8").data, ids.bounds
    else:
        text = getattr(column, "storage", column).cast(TEXT).fill_null("")
        _, offsets, content = text.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
        data = memoryview(content or b"")
    return (data[start:stop] for start, stop in pairwise(bounds.tolist()))
