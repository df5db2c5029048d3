"""Cut a format that must be read from its start, record by record, into segments."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from tokenmill.cells import repaired
from tokenmill.sources.compression import DamagedFileError
from tokenmill.sources.formats.characters import NOT_UTF8
from tokenmill.sources.segment import Reading, Row, Segment
from tokenmill.wording import excerpt

_BYTES_AT_A_TIME = 1 << 20


class Bad(NamedTuple):
    cause: str


class Dropped(NamedTuple):
    reason: str


Record = tuple[int, Row | Bad | Dropped, int]  # its row in the file, itself, and about its size


def read_records(
    records: Iterable[Record], stream: BinaryIO, reading: Reading, noun: str
) -> Iterator[Segment]:
    """`noun` is what a row is called in messages."""
    segment, stored_start = new_segment(reading, 0, 0, noun), 0
    rows: list[Row] = []
    numbers: list[int] = []
    flushed = 0

    def flush() -> None:
        nonlocal flushed
        segment.add_rows(rows, numbers)
        flushed, rows[:], numbers[:] = segment.size, [], []

    try:
        for row, record, size in records:
            if segment.size >= reading.rules.batch_bytes:
                flush()
                segment.length, segment.following = row - segment.first_row, segment.number + 1
                segment.stored_bytes = stream.tell() - stored_start
                stored_start += segment.stored_bytes
                if segment.number in reading.share:
                    yield segment
                segment, flushed = new_segment(reading, segment.number + 1, row, noun), 0
            number = row - segment.first_row
            segment.length, segment.size = number + 1, segment.size + size
            if segment.number not in reading.share:
                continue
            if isinstance(record, Bad):
                segment.add_bad_row(number, record.cause)
            elif isinstance(record, Dropped):
                segment.add_dropped_row(number, record.reason)
            else:
                rows.append(record)
                numbers.append(number)
                if segment.size - flushed >= _BYTES_AT_A_TIME:
                    flush()
    except DamagedFileError as error:
        segment.end_at_damage(error)
    flush()
    segment.stored_bytes = reading.file.info.size - stored_start
    if segment.number in reading.share:
        yield segment


def new_segment(reading: Reading, number: int, first_row: int, noun: str) -> Segment:
    return Segment(reading, number, first_row, partial(_locate, reading.path, noun, first_row))


def _locate(path: str, noun: str, first_row: int, row: int) -> str:
    return f"{path}, {noun} {first_row + row + 1}"


def as_row(item: Any) -> Row | Bad:
    """An item of a list of documents: a string is its text, and a list its ids."""
    if isinstance(item, Mapping):
        return item
    if isinstance(item, str) or item is None:
        return {"text": item}
    if isinstance(item, list | tuple) or getattr(item, "ndim", 0) == 1:
        return {"input_ids": item}
    return Bad(f"it is not an object, a string or a list of ids: {excerpt(item, 60)}")


def if_utf8(row: Row, reading: Reading) -> Row | Bad:
    """For a row whose bytes were not all UTF-8: only the fields in use have to be."""
    columns = reading.rules.stored_columns
    used = row if columns is None else [row.get(name) for name in columns]
    return Bad(NOT_UTF8) if repaired(used)[1] else row
