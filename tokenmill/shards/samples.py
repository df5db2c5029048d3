"""Read what a chunk holds beside its tokens."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.shards.chunk import Chunk
from tokenmill.shards.columns import decode_column
from tokenmill.shards.index import ColumnType


def read_bounds(chunk: Chunk, first: int, end: int) -> NDArray[np.int64]:
    """The first token of each of these documents, then the end of the last."""
    tokens = chunk.head.arrays["tokens"]
    offsets = chunk.read("header", first + 1, end + 2).astype(np.int64)
    return (offsets - tokens.offset) // np.dtype(tokens.dtype).itemsize


def read_mask(chunk: Chunk, start: int, stop: int) -> NDArray[np.bool_]:
    """For each of these tokens, whether it is a target."""
    if "mask" not in chunk.head.arrays:
        return np.zeros(stop - start, bool)  # an encoder's inputs have no targets
    bits = np.unpackbits(chunk.read("mask", start // 8, -(-stop // 8)), bitorder="little")
    return bits[start % 8 : start % 8 + stop - start].view(bool)


def read_column(chunk: Chunk, name: str, column: ColumnType, start: int, stop: int) -> Any:
    """The cells of these documents."""
    return decode_column(name, column, chunk.head.arrays, chunk.read, start, stop)
