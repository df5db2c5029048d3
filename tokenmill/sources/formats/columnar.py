"""Parquet and Arrow. Only the columns in use are read, a few megabytes at a time."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from math import ceil
from typing import Any, BinaryIO, NamedTuple, cast

import pyarrow as pa

from tokenmill.cells import TEXT, to_values
from tokenmill.errors import TokenmillError
from tokenmill.sources.compression import (
    DamagedFileError,
    damaged_file,
    decompressed_pieces,
    is_compressed,
)
from tokenmill.sources.formats.characters import NOT_UTF8
from tokenmill.sources.formats.records import new_segment
from tokenmill.sources.segment import Reading, Segment

_BYTES_AT_A_TIME = 1 << 20
_LEAST_BYTES_A_VALUE = 4  # a dictionary makes a column look smaller than it is in memory
_UNREADABLE = (pa.ArrowException, OSError)


class _Slice(NamedTuple):
    """Rows of one row group that go to one segment."""

    segment: int
    group: int
    start: int
    stop: int
    size: int


def read_parquet(stream: BinaryIO, reading: Reading) -> Iterator[Segment]:
    from pyarrow import parquet

    try:
        with _unpacked(stream, reading) as plain:
            try:
                file = parquet.ParquetFile(plain, buffer_size=_BYTES_AT_A_TIME, pre_buffer=False)
            except _UNREADABLE as error:
                raise damaged_file(reading.path, f"it is not whole Parquet ({error})") from None
            yield from _parquet_segments(file, reading)
    except DamagedFileError as error:
        segment = new_segment(reading, 0, 0, "row")
        segment.end_at_damage(error)
        yield from [segment] if 0 in reading.share else []
    except _UNREADABLE as error:
        raise TokenmillError(
            f"{reading.path}: a row group cannot be read ({error}). Download or copy it again."
        ) from None


def _parquet_segments(file: Any, reading: Reading) -> Iterator[Segment]:
    names = file.schema_arrow.names
    used = _used(names, reading)
    slices = list(_slices(file.metadata, used, reading.rules.batch_bytes))
    total, first_row = sum(each.size for each in slices), 0
    cursor = _GroupCursor(file, used)
    for number, group in groupby(slices, lambda each: each.segment):
        own, segment = list(group), new_segment(reading, number, first_row, "row")
        first_row += sum(each.stop - each.start for each in own)
        if number in reading.share:
            for each in own:
                for rows in cursor.read(each):
                    _add(segment, rows, names)
            segment.size = sum(each.size for each in own)
            segment.stored_bytes = reading.file.info.size * segment.size // (total or 1)
            segment.following = number + 1 if number < slices[-1].segment else None
            yield segment
    if not slices and 0 in reading.share:
        yield new_segment(reading, 0, 0, "row")


def _slices(metadata: Any, used: Sequence[str], batch_bytes: int) -> Iterator[_Slice]:
    """From the footer alone, so that every worker cuts the file in the same places."""
    prefixes = tuple(f"{name}." for name in used)
    paths = (f"{metadata.schema.column(n).path}." for n in range(metadata.num_columns))
    leaves = [number for number, path in enumerate(paths) if path.startswith(prefixes)]
    segment = filled = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        columns = map(group.column, leaves)
        sizes = (
            max(c.total_uncompressed_size, c.num_values * _LEAST_BYTES_A_VALUE) for c in columns
        )
        size, rows = max(sum(sizes), group.num_rows, 1), group.num_rows
        step = max(1, ceil(rows / ceil(size / batch_bytes)))
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            share = size * (stop - start) // rows
            if filled and filled + share > batch_bytes:
                segment, filled = segment + 1, 0
            filled += share
            yield _Slice(segment, number, start, stop, share)


class _GroupCursor:
    """A row group can only be read from its start, so its next slice goes on from the last."""

    def __init__(self, file: Any, columns: Sequence[str]) -> None:
        self._file, self._columns = file, columns
        self._group, self._start = -1, 0
        self._pieces: Iterator[Any] = iter(())
        self._piece: Any = None

    def read(self, wanted: _Slice) -> Iterator[pa.RecordBatch]:
        if wanted.group != self._group:
            rows = max(1, _BYTES_AT_A_TIME * (wanted.stop - wanted.start) // (wanted.size or 1))
            self._pieces = self._file.iter_batches(
                min(rows, 1 << 16), [wanted.group], self._columns, use_threads=False
            )
            self._group, self._start, self._piece = wanted.group, 0, next(self._pieces)
        while True:
            end = self._start + self._piece.num_rows
            if end > wanted.start:
                yield self._piece[max(wanted.start - self._start, 0) : wanted.stop - self._start]
            if end >= wanted.stop:
                break
            self._start, self._piece = end, next(self._pieces)
        if wanted.stop == self._file.metadata.row_group(wanted.group).num_rows:
            self._pieces, self._piece = iter(()), None  # its pages can be tens of megabytes


def read_arrow(stream: BinaryIO, reading: Reading) -> Iterator[Segment]:
    segment, total = new_segment(reading, 0, 0, "row"), reading.file.info.size
    stored_start = 0
    try:
        with _unpacked(stream, reading) as plain:
            for rows, names in _arrow_pieces(plain, reading):
                if segment.size >= reading.rules.batch_bytes:
                    segment.following = segment.number + 1
                    segment.stored_bytes = stream.tell() - stored_start
                    stored_start += segment.stored_bytes
                    yield from [segment] if segment.number in reading.share else []
                    first_row = segment.first_row + segment.length
                    segment = new_segment(reading, segment.number + 1, first_row, "row")
                segment.size += rows.nbytes + rows.num_rows
                if segment.number in reading.share:
                    _add(segment, rows, names)
                else:
                    segment.length += rows.num_rows
    except DamagedFileError as error:
        segment.end_at_damage(error)
    segment.stored_bytes = total - stored_start
    yield from [segment] if segment.number in reading.share else []


def _arrow_pieces(stream: BinaryIO, reading: Reading) -> Iterator[tuple[Any, list[str]]]:
    is_file_form = stream.read(6) == b"ARROW1"
    stream.seek(0)
    try:
        reader = pa.ipc.open_file(stream) if is_file_form else pa.ipc.open_stream(stream)
        names = reader.schema.names
        used = _used(names, reading)
        for whole in (
            map(reader.get_batch, range(reader.num_record_batches)) if is_file_form else reader
        ):
            rows = whole.select(used)
            rows.validate()
            step = max(1, rows.num_rows * _BYTES_AT_A_TIME // (rows.nbytes + 1))
            yield from ((rows[at : at + step], names) for at in range(0, rows.num_rows, step))
    except _UNREADABLE as error:
        raise damaged_file(reading.path, f"it is not a whole Arrow file ({error})") from None
    if not is_file_form:
        stream.seek(-4, 2)
        if stream.read() != b"\0\0\0\0":  # Arrow's reader takes a cut between batches as the end
            raise damaged_file(reading.path, "the Arrow stream is truncated")


def _used(names: Sequence[str], reading: Reading) -> list[str]:
    wanted = reading.rules.stored_columns
    used = [name for name in names if wanted is None or name in wanted]
    for name in used:
        if used.count(name) > 1:
            raise TokenmillError(f"{reading.path}: two columns are named {name!r}. Rename one.")
    return used


def _add(segment: Segment, rows: pa.RecordBatch, names: Sequence[str]) -> None:
    numbers = range(segment.length, segment.length + rows.num_rows)
    has_function = segment.rules.function is not None
    try:
        columns = {name: _plain(rows[name], segment) for name in rows.schema.names}
        cells = {name: to_values(each) for name, each in columns.items()} if has_function else {}
    except (ValueError, OverflowError) as error:
        if len(numbers) > 1:  # halve it until the rows at fault stand alone
            _add(segment, rows[: len(numbers) // 2], names)
            _add(segment, rows[len(numbers) // 2 :], names)
            return
        segment.add_bad_row(
            numbers[0],
            NOT_UTF8.partition(";")[0]
            if "utf" in str(error).lower()
            else f"a cell cannot be read ({error})",
        )
    else:
        if has_function:
            segment.file_columns.update(names)
            dicts = [{name: each[n] for name, each in cells.items()} for n in range(len(numbers))]
            segment.add_rows(dicts, numbers)
        else:
            segment.seen.update(names)
            segment.add_columns(columns, numbers)
    segment.length = numbers.stop


def _plain(column: pa.Array, segment: Segment) -> pa.Array:
    """Text in one type, and checked: neither reader looks at what its strings hold."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column.type, pa.JsonType):
        column = column.storage
    is_bytes = column.type in (pa.binary(), pa.large_binary(), pa.binary_view())
    if column.type in (pa.string(), pa.string_view()) or (is_bytes and not segment.rules.function):
        column = column.cast(TEXT)
    column.validate(full=True)
    return column


@contextmanager
def _unpacked(stream: BinaryIO, reading: Reading) -> Iterator[BinaryIO]:
    """These formats need to seek, so a file that is compressed as a whole goes through the disk."""
    if not is_compressed(stream):
        yield stream
        return
    with tempfile.TemporaryFile() as plain:
        plain.writelines(decompressed_pieces(stream, reading.path))
        plain.seek(0)
        yield cast(BinaryIO, plain)
