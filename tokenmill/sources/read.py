"""Turn a task into batches."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.batch import CAUSE, MOST_PROBLEMS, REASON, ROW, Batch, BatchKey, Origin, Span
from tokenmill.shards.ledger import Ledger, total
from tokenmill.sources.arena import join_pieces
from tokenmill.sources.formats.choose import read_file
from tokenmill.sources.segment import Reading, Segment
from tokenmill.sources.units import Task, Unit

_START_BYTES = 1 << 16


def read_task(task: Task) -> Generator[Batch]:
    unit = task.unit
    if len(unit.files) > 1:
        yield from _read_group(task)
        return
    file = unit.files[0]
    for segment in read_file(Reading(file, unit.rules, task.share, unit.repeat)):
        yield _batch(unit, segment.number, segment.following, [segment])


def _read_group(task: Task) -> Iterator[Batch]:
    unit = task.unit
    pending: list[Segment] = []
    size = number = bad_rows = 0
    for file in unit.files:
        reading = Reading(file, unit.rules, repeat=unit.repeat, earlier_bad_rows=bad_rows)
        for segment in read_file(reading):
            bad_rows += len(segment.bad_rows)
            pending.append(segment)
            size += segment.size
            is_last = file is unit.files[-1] and segment.following is None
            if is_last or segment.following is not None or size >= unit.rules.batch_bytes:
                if number in task.share:
                    yield _batch(unit, number, None if is_last else number + 1, pending)
                pending, size, number = [], 0, number + 1


def _batch(unit: Unit, number: int, following: int | None, segments: Sequence[Segment]) -> Batch:
    origin = Origin(
        spans=(),
        following=following,
        unit=unit.fingerprint,
        units_in_source=unit.units_in_source,
        stored_bytes=sum(segment.stored_bytes for segment in segments),
        max_bad_rows=unit.rules.max_bad_rows,
        max_document_bytes=unit.rules.max_document_bytes,
    )
    return assemble(BatchKey(*unit.key, number), origin, segments)


def assemble(key: BatchKey, origin: Origin, segments: Sequence[Segment]) -> Batch:
    """Make one batch of these segments, which it empties."""
    spans, problems, tables, start = [], [], [], 0
    for segment in segments:
        segment.settle_names()
        spans.append(_span(segment))
        problems += [(start + row, cause) for row, cause in segment.causes.items()]
        tables += [(rows + start, columns) for rows, columns in segment.tables if len(rows)]
        segment.tables, segment.arena = [], None
        start += segment.length
    ledger = total(
        Ledger(rows_read=s.rows_read, rows_added=s.rows_added, dropped=s.dropped, changes=s.changes)
        for s in segments
    )
    notices = {text: s.reading.file.name for s in reversed(segments) for text in sorted(s.notices)}
    origin = replace(
        origin,
        spans=tuple(spans),
        notices=notices,
        problems=tuple(sorted(problems)[:MOST_PROBLEMS]),
        bad_rows=sum(len(segment.bad_rows) for segment in segments),
    )
    rules = segments[0].rules
    dropped = _dropped(segments) if rules.keeps_dropped else None
    batch, where = Batch(key, _joined(tables), origin, ledger, dropped=dropped), rules.where
    return where.apply(batch) if where else batch


def _span(segment: Segment) -> Span:
    seen = frozenset(segment.seen) if segment.tells_columns else None
    is_lacking = seen is not None and segment.rules.lacking(seen)
    return Span(
        segment.reading.file.name,
        segment.length,
        seen,
        segment.locate,
        segment.damage,
        segment.records_key,
        frozenset(segment.unread),
        partial(_read_start, segment.reading) if is_lacking else None,
    )


def _read_start(reading: Reading) -> Batch:
    rules = replace(
        reading.rules, batch_bytes=_START_BYTES, columns=None, required=(), sample=None, where=None
    )
    with closing(read_file(Reading(reading.file, rules))) as segments:
        return assemble(BatchKey(0, 0, "", 0), Origin((), None, "", 1, 0), [next(segments)])


def _dropped(segments: Sequence[Segment]) -> tuple[pa.RecordBatch, ...]:
    """These rows never got their columns, so only their numbers and reasons are known."""
    starts = accumulate((segment.length for segment in segments), initial=0)
    pairs = zip(starts, segments, strict=False)
    rows = [(start + row, *why) for start, segment in pairs for row, *why in segment.drop_list]
    if not rows:
        return ()
    return (pa.record_batch(list(zip(*rows, strict=True)), names=[ROW, REASON, CAUSE]),)


def _joined(tables: list[tuple[Any, dict[str, pa.Array]]]) -> pa.RecordBatch:
    names = dict.fromkeys(name for _, table in tables for name in table)
    columns = {
        name: join_pieces(
            [table[name] if name in table else pa.nulls(len(rows)) for rows, table in tables]
        )
        for name in names
    }
    numbers = np.concatenate([np.empty(0, np.uint32), *(rows for rows, _ in tables)])
    return pa.record_batch(columns | {ROW: pa.array(numbers)})
