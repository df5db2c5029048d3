"""The first rows of a dataset of text."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from tokenmill.inspection.display import cells_text, marked_line
from tokenmill.shards.dataset import Shards
from tokenmill.shards.text_dataset import read_text_file

_EXAMPLE_KEYS = ("text", "prompt", "completion", "chosen", "rejected", "messages")


def first_rows(shards: Shards, count: int) -> list[dict[str, Any]]:
    return list(islice(_rows(shards, count), count))


def _rows(shards: Shards, count: int) -> Iterator[dict[str, Any]]:
    from tokenmill.shards.text_tables import decode_table  # It imports Arrow.

    assert shards.index.content is not None
    for number in range(len(shards.index.chunks)):
        table = decode_table(read_text_file(shards, number), shards.index.content.kind)
        yield from table.slice(0, count).to_pylist()


def row_line(row: dict[str, Any], colour: bool) -> str:
    example, cells = parted(row)
    return " ".join([marked_line([(example, False)], colour), *cells_text(cells)])


def parted(row: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Give a row's example as one text, and its other cells."""
    parts = {name: _as_text(row[name]) for name in row if name in _EXAMPLE_KEYS}
    example = parts.get("text") or "\n".join(f"{name}: {own}" for name, own in parts.items())
    shown = {"text"} if parts.get("text") else parts
    return example, {name: cell for name, cell in row.items() if name not in shown}


def _as_text(cell: Any) -> str:
    if isinstance(cell, list) and all(isinstance(each, dict) for each in cell):
        return " ".join(f"[{each['role']}] {each['content']}" for each in cell)
    return "" if cell is None else str(cell)
