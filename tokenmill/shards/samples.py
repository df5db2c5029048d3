"""Read what a chunk holds beside its tokens."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.shards.chunk import Chunk
from tokenmill.shards.columns import decode_column
from tokenmill.shards.index import ColumnType


def read_mask(chunk: Chunk, start: int, stop: int) -> NDArray[np.bool_]:
    """For each of these tokens, whether it is a target."""
    bits = np.unpackbits(chunk.read("mask", start // 8, -(-stop // 8)), bitorder="little")
    return bits[start % 8 : start % 8 + stop - start].view(bool)


def read_column(chunk: Chunk, name: str, column: ColumnType, start: int, stop: int) -> Any:
    """The cells of these documents."""
    return decode_column(name, column, chunk.head.arrays, chunk.read, start, stop)
