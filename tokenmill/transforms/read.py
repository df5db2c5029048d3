"""Where batches come from: files, or a PCollection of dicts."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import Annotated, Any, Literal

import apache_beam as beam
import msgspec

from tokenmill.batch import Batch
from tokenmill.errors import UsageError
from tokenmill.runners.cores import usable_cores
from tokenmill.sources.dicts import batch_of_bucket, bucket_of, encode_row
from tokenmill.sources.files import find_files
from tokenmill.sources.read import read_task
from tokenmill.sources.rules import FormatName, ReadRules, TextBy
from tokenmill.sources.units import Task, plan_tasks, plan_units
from tokenmill.storage import Options
from tokenmill.transforms.plumbing import Spread
from tokenmill.writer.write import DEFAULT_CHUNK_TOKENS, batch_bytes_for

_DEFAULT_BATCH_BYTES = batch_bytes_for(DEFAULT_CHUNK_TOKENS)
_Path = str | os.PathLike[str]


class Read(beam.PTransform):
    """Read a file, folder or glob, or a list of them, as batches. Files are listed at once.

    Several reads that go into one dataset need different `source` numbers, which order them.
    """

    def __init__(
        self,
        path: _Path | Sequence[_Path],
        *,
        columns: Sequence[str] | None = None,
        format: FormatName | None = None,
        text_by: TextBy = "file",
        source: int = 0,
        batch_bytes: int = _DEFAULT_BATCH_BYTES,
        max_bad_rows: int = 0,
        invalid_text: Literal["replace", "fail"] = "replace",
        storage: Options = None,
    ) -> None:
        super().__init__()
        if isinstance(columns, str):
            raise UsageError(f"columns must be a list of names, such as [{columns!r}].")
        wanted = None if columns is None else tuple(columns)
        rules = ReadRules(
            batch_bytes,
            wanted,
            format,
            text_by,
            max_bad_rows=max_bad_rows,
            invalid_text=invalid_text,
        )
        _check(rules)
        paths = [path] if isinstance(path, str | os.PathLike) else path
        units = plan_units(
            find_files([os.fspath(each) for each in paths], storage, format), rules, source
        )
        self._read = ReadTasks(plan_tasks(units, usable_cores()))

    def expand(self, start: beam.pvalue.PBegin) -> beam.PCollection:
        return start | self._read


def _check(rules: ReadRules) -> None:
    shapes: dict[str, Any] = {
        "batch_bytes": Annotated[int, msgspec.Meta(ge=1)],
        "max_bad_rows": Annotated[int, msgspec.Meta(ge=0)],
        "format": FormatName | None,
        "text_by": TextBy,
        "invalid_text": Literal["replace", "fail"],
    }
    for name, shape in shapes.items():
        try:
            msgspec.convert(getattr(rules, name), shape)
        except msgspec.ValidationError as error:
            raise UsageError(f"{name}: {error}.") from None


class ReadTasks(beam.PTransform):
    def __init__(self, tasks: Sequence[Task], after: Sequence[beam.PCollection] = ()) -> None:
        super().__init__()
        # Rules can hold a large function, so they travel once instead of with every task.
        self._rules = {task.unit.source: task.unit.rules for task in tasks}
        self._tasks = Spread([_with_rules(task, ReadRules(0)) for task in tasks], after)

    def expand(self, start: beam.pvalue.PBegin) -> beam.PCollection:
        return start | self._tasks | beam.FlatMap(_read, self._rules).with_output_types(Batch)


def _read(task: Task, rules: Mapping[int, ReadRules]) -> Iterator[Batch]:
    return read_task(_with_rules(task, rules[task.unit.source]))


def _with_rules(task: Task, rules: ReadRules) -> Task:
    return Task(replace(task.unit, rules=rules), task.share)


class BatchRows(beam.PTransform):
    """Group a PCollection of dicts into batches.

    A PCollection has no order, so rows are ordered by a hash of their content. They all cross a
    shuffle, which makes this far slower than `Read`.
    """

    def __init__(self, *, source: int = 0, batch_bytes: int = _DEFAULT_BATCH_BYTES) -> None:
        super().__init__()
        self._source, self._rules = source, ReadRules(batch_bytes)
        _check(self._rules)

    def expand(self, dicts: beam.PCollection) -> beam.PCollection:
        rows = dicts | beam.Map(encode_row)
        count = rows | beam.Map(len) | beam.CombineGlobally(sum) | beam.Map(self._bucket_count)
        buckets = beam.pvalue.AsSingleton(count)
        # A marker in every bucket yields its batch even if no row does, so none seems lost.
        markers = count | beam.FlatMap(_markers)
        return (
            (rows | beam.Map(_keyed, buckets), markers)
            | beam.Flatten()
            | beam.GroupByKey()
            | beam.Map(self._batch, buckets).with_output_types(Batch)
        )

    def _bucket_count(self, size: int) -> int:
        return max(1, ceil(size / self._rules.batch_bytes))

    def _batch(self, group: tuple[int, Iterable[bytes]], buckets: int) -> Batch:
        bucket, rows = group
        return batch_of_bucket(bucket, filter(None, rows), buckets, self._source, self._rules)


def _markers(buckets: int) -> list[tuple[int, bytes]]:
    return [(bucket, b"") for bucket in range(buckets)]


def _keyed(row: bytes, buckets: int) -> tuple[int, bytes]:
    return bucket_of(row, buckets), row
