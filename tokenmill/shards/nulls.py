"""Read a stored column back with its nulls.

A null was stored as NaN, or as an empty text or list. Those are taken for nulls only at the level
where the column's type says that there are any.
"""

from typing import Any

import numpy as np

from tokenmill.shards.chunk import Chunk
from tokenmill.shards.columns import read_column
from tokenmill.shards.index import ColumnType

_TYPES = {"bool": bool, "int": int}


def read_cells(chunk: Chunk, name: str, column: ColumnType, first: int, end: int) -> list[Any]:
    """Give the cells of some documents of a chunk as plain Python values."""
    return _restored(read_column(chunk, name, column, first, end), column, level=0)


def _restored(cells: Any, column: ColumnType, level: int) -> list[Any]:
    has_nulls = level == column.null_depth
    if isinstance(cells, np.ndarray):
        numbers: list[Any] = cells.tolist()
        own_type = _TYPES.get(column.leaf, float)
        return [own_type(n) if n == n else None for n in numbers] if has_nulls else numbers
    if level < column.depth:
        cells = [_restored(cell, column, level + 1) for cell in cells]
    return [cell or None for cell in cells] if has_nulls else list(cells)
