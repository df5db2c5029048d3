"""The parts of the page that show how the documents' languages and scores are spread."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tokenmill.inspection.cards import card, note
from tokenmill.inspection.charts import bar, colour, share, table
from tokenmill.inspection.markup import Content, tag
from tokenmill.inspection.survey import choose_chunks
from tokenmill.shards.columns import METADATA
from tokenmill.shards.dataset import Shards
from tokenmill.shards.index import ColumnType
from tokenmill.shards.nulls import read_cells
from tokenmill.shards.text_dataset import read_text_file
from tokenmill.wording import counted

_MOST_BARS, _MOST_COLUMNS = 12, 8
_MOST_TEXT_FILES = 4  # of each split, since each has to be read whole
_NONE = "no value"

_Counts = dict[Any, float]  # how many documents have each value


def spread_cards(splits: Sequence[Shards], most_chunks: int) -> Iterator[Content]:
    columns = [(name, own) for name, own in splits[0].metadata.items() if _is_shown(name, own)]
    columns = columns[:_MOST_COLUMNS]
    counts: dict[str, _Counts] = {name: {} for name, _ in columns}
    read = chunks = 0
    for shards in splits if columns else ():
        chosen = choose_chunks(shards, _MOST_TEXT_FILES if shards.is_text else most_chunks)
        read += len(chosen)
        chunks += sum(chunk.chunk_size > 0 for chunk in shards.index.chunks)
        for number, weight in chosen.items():
            for name, cells in _cells(shards, number, list(counts)).items():
                for value, count in Counter(cells).items():
                    counts[name][value] = counts[name].get(value, 0) + count * weight
    unit = "file" if splits[0].is_text else "chunk"
    basis = note(f"Estimated from {read:,} of {counted(chunks, unit)}.") if read < chunks else ""
    for name, column in columns:
        known = {v: n for v, n in counts[name].items() if _is_known(v)}
        if known:
            bins = _commonest(known) if column.leaf == "text" else _ranges(known)
            missing = sum(n for value, n in counts[name].items() if not _is_known(value))
            bars = _bars([*bins, *([(_NONE, missing)] if missing else [])], "~" if basis else "")
            yield card(f"Documents by {name}", bars, basis)


def _is_shown(name: str, column: ColumnType) -> bool:
    """Any column of floats may be a score. Whole numbers are more often ids."""
    if column.depth:
        return False
    if column.leaf == "text":
        return name.rpartition(".")[2] in ("language", "lang")
    return column.leaf == "float" or (column.leaf == "int" and "score" in name)


def _is_known(value: Any) -> bool:
    return bool(value) if isinstance(value, str | None) else math.isfinite(value)


def _cells(shards: Shards, number: int, names: Sequence[str]) -> dict[str, list[Any]]:
    names = [name for name in names if name in shards.metadata]
    if shards.is_text:
        from tokenmill.shards.text_tables import decode_table  # It imports Arrow.

        assert shards.index.content is not None
        rows = decode_table(read_text_file(shards, number), shards.index.content.kind)
        return {name: rows[name].to_pylist() for name in names if name in rows.schema.names}
    chunk = shards.open_chunk(number)
    size = chunk.entry.chunk_size
    return {
        name: read_cells(chunk, METADATA + name, shards.metadata[name], 0, size) for name in names
    }


def _commonest(counts: _Counts) -> list[tuple[str, float]]:
    ordered = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
    if len(rest := ordered[_MOST_BARS - 1 :]) < 2:
        return ordered
    return [*ordered[: _MOST_BARS - 1], (f"{len(rest):,} others", sum(n for _, n in rest))]


def _ranges(counts: Mapping[float, float]) -> list[tuple[str, float]]:
    """Bins have round edges, so that each can be written as a limit."""
    if len(counts) <= _MOST_BARS:
        return [(f"{value:g}", counts[value]) for value in sorted(counts)]
    values = np.array(list(counts), np.float64)
    least = values.max() / (_MOST_BARS - 1) - values.min() / (_MOST_BARS - 1)
    power = 10.0 ** math.floor(math.log10(least))
    width = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
    steps = (values / width).round(9)  # 0.3 / 0.1 is just under 3.
    # A score of exactly 1 gets no bin of its own.
    places = np.floor(steps).clip(max=np.ceil(steps.max()) - 1)
    first = places.min()
    sums = np.bincount((places - first).astype(np.int64), list(counts.values())).tolist()
    return [
        (f"{(first + at) * width:.12g} to {(first + at + 1) * width:.12g}", amount)
        for at, amount in enumerate(sums)
    ]


def _bars(bins: Sequence[tuple[str, float]], about: str) -> Content:
    amounts = [amount for _, amount in bins]
    rows = [
        [
            tag("bdi", name),
            bar([(n, colour(0))], max(amounts)),
            f"{about}{n:,.0f}",
            share(n, sum(amounts)),
        ]
        for name, n in bins
    ]
    return table([], rows, "bars spread")
