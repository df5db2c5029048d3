"""Kept columns: text, numbers and ragged lists of them, as flat arrays and their bounds."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.shards.index import MOST_COLUMN_DEPTH, ColumnType, Leaf
from tokenmill.shards.layout import Array

_LEAVES: dict[type, Leaf] = {bool: "bool", int: "int", float: "float", str: "text"}
_NUMBERS: list[Leaf] = ["bool", "int", "float"]  # each can hold those before it
_DTYPES = {"bool": np.bool_, "int": np.int64, "float": np.float64, "none": np.float64}


def type_of(value: Any, depth: int = 0) -> ColumnType:
    """Raises ValueError for what cannot be stored."""
    if isinstance(value, list) and depth < MOST_COLUMN_DEPTH:
        empty = ColumnType("none", depth + 1)
        return reduce(common_type, {type_of(item, depth + 1) for item in value}, empty)
    if value is None:
        return ColumnType("none", depth, null_depth=depth)
    if type(value) not in _LEAVES or (type(value) is int and abs(value) >= 2**63):
        raise ValueError("only text, 64-bit numbers and lists of them can be kept")
    return ColumnType(
        _LEAVES[type(value)], depth, is_wide=type(value) is int and abs(value) > 2**53
    )


def common_type(first: ColumnType, second: ColumnType) -> ColumnType:
    shallow, deep = sorted([first, second], key=lambda each: (each.depth, each.leaf != "none"))
    leaves = {first.leaf, second.leaf} - {"none"}
    if (shallow.depth < deep.depth and shallow.leaf != "none") or leaves > {"text"}:
        raise ValueError(" is mixed with ".join(sorted([describe(first), describe(second)])))
    leaf = max(leaves, key=_NUMBERS.index) if len(leaves) > 1 else deep.leaf
    null_depth, is_wide = max(first.null_depth, second.null_depth), first.is_wide or second.is_wide
    common = ColumnType(leaf, deep.depth, null_depth, is_wide)
    if is_wide and stored_leaf(common) == "float":
        raise ValueError("an integer above 2^53 is mixed with floats or nulls")
    return common


def describe(column: ColumnType) -> str:
    return "a list of " * column.depth + stored_leaf(column)


def stored_leaf(column: ColumnType) -> Leaf:
    """A missing number is NaN, which needs a float."""
    has_gaps = column.null_depth == column.depth
    return "float" if has_gaps and column.leaf in _NUMBERS else column.leaf


def column_type(values: Sequence[Any]) -> ColumnType:
    return reduce(common_type, set(map(type_of, values)), ColumnType("none", 0))


def encode_column(name: str, values: Sequence[Any]) -> dict[str, Array]:
    column, arrays = column_type(values), {}
    for level in range(column.depth):
        arrays[f"bounds{level}:{name}"] = _bounds([len(value or ()) for value in values])
        values = [item for value in values for item in value or ()]
    if column.leaf == "text":
        encoded = [(value or "").encode() for value in values]
        arrays[f"text:{name}"] = _bounds(list(map(len, encoded)))
        arrays[f"values:{name}"] = np.frombuffer(b"".join(encoded), np.uint8)
    elif column.leaf != "none":
        arrays[f"values:{name}"] = np.array(values, _DTYPES[stored_leaf(column)])
    return arrays


def decode_column(
    name: str,
    column: ColumnType,
    arrays: Mapping[str, object],
    read: Callable[[str, int, int], Array],
    start: int,
    stop: int,
) -> Any:
    """The cells of some documents of a chunk. An innermost list of numbers is an array."""

    def items(level: int, start: int, stop: int) -> Any:
        if f"bounds{level}:{name}" in arrays:
            bounds = read(f"bounds{level}:{name}", start, stop + 1).tolist()
            inner = items(level + 1, bounds[0], bounds[-1])
            return [inner[low - bounds[0] : high - bounds[0]] for low, high in pairwise(bounds)]
        if f"text:{name}" in arrays:
            bounds = read(f"text:{name}", start, stop + 1).tolist()
            data, base = read(f"values:{name}", bounds[0], bounds[-1]).tobytes(), bounds[0]
            return [data[low - base : high - base].decode() for low, high in pairwise(bounds)]
        if f"values:{name}" in arrays:
            return read(f"values:{name}", start, stop).astype(_DTYPES[stored_leaf(column)])
        return missing_cells(column, level, stop - start)

    return items(0, start, stop)


def missing_cells(column: ColumnType, level: int, count: int) -> Any:
    """What stands in for nulls, and for the rows that fill a batch."""
    if level < column.depth:
        return [missing_cells(column, level + 1, 0) for _ in range(count)]
    if column.leaf == "text":
        return [""] * count
    dtype = _DTYPES[stored_leaf(column)]
    return np.full(count, np.nan if dtype is np.float64 else 0, dtype)


def _bounds(lengths: Sequence[int]) -> Array:
    return np.cumsum([0, *lengths], dtype=np.int64)
