"""Pick a file's reader: Parquet, Arrow and pickles by content, others by `format` or by name."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO

from tokenmill.errors import TokenmillError
from tokenmill.sources.compression import (
    PIECE_BYTES,
    DamagedFileError,
    decompressed_pieces,
    decompressed_whole,
)
from tokenmill.sources.formats.characters import text_pieces
from tokenmill.sources.formats.columnar import read_arrow, read_parquet
from tokenmill.sources.formats.delimited import read_csv, read_tsv
from tokenmill.sources.formats.json_values import read_json
from tokenmill.sources.formats.jsonl import read_jsonl, read_short_jsonl
from tokenmill.sources.formats.lines import can_seek
from tokenmill.sources.formats.names import FORMATS, format_of_name
from tokenmill.sources.formats.pickles import read_pickle
from tokenmill.sources.formats.text import read_text
from tokenmill.sources.rules import FormatName
from tokenmill.sources.segment import Reading, Segment
from tokenmill.sources.starts import Starts
from tokenmill.wording import listing

_READERS: dict[FormatName, Callable[[BinaryIO, Reading], Iterator[Segment]]] = {
    "jsonl": read_jsonl,
    "json": read_json,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "csv": read_csv,
    "tsv": read_tsv,
    "text": read_text,
    "pickle": read_pickle,
}
_BINARY = Starts[FormatName](
    {
        rb"PAR1\x15": "parquet",
        rb"ARROW1\0\0|\xff{4}": "arrow",
        rb"\x80[\x02-\x05]": "pickle",
    }
)
_NOT_DATA = Starts(
    {
        rb"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
        rb".{257}ustar[\0 ]": "a tar archive. Unpack it first",
        rb"version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
    }
)
_START = rb"(\xef\xbb\xbf|\s)*"
_ARRAY_OR_INDENTED = re.compile(_START + rb"(\[|\{\s*\n)")
_OBJECT_LINES = re.compile(_START + rb"\{.*\}[ \r]*\n\s*\S")
_JSON_START = re.compile(_START + rb'(\{\s*"|\[\s*[{"])')
_HEAD_BYTES = 1 << 16
_SMALL_FILE_BYTES = 1 << 18


def read_file(reading: Reading) -> Iterator[Segment]:
    file = reading.file
    if file.info.size > _SMALL_FILE_BYTES:
        with file.place.open(file.info) as stream:
            yield from _segments(stream, reading)
        return
    data = file.place.read_small(file.info)
    if text := _usual_json_lines(data, reading):
        yield from read_short_jsonl(text, reading)
    else:
        yield from _segments(io.BytesIO(data), reading)


def _segments(stream: BinaryIO, reading: Reading) -> Iterator[Segment]:
    for segment in _READERS[_format_of(stream, reading)](stream, reading):
        if segment.reaches_limit:
            segment.following = None
        yield segment
        if segment.reaches_limit:
            return


def _usual_json_lines(data: bytes, reading: Reading) -> bytes | None:
    """The text of a file that needs none of the care below, which would take longer than it."""
    rules = reading.rules
    named = rules.format or format_of_name(reading.file.name)
    if named not in ("jsonl", "json") or rules.encoding:
        return None
    text = decompressed_whole(data, min(rules.batch_bytes, PIECE_BYTES)) or b""
    is_usual = text.startswith(b'{"') and b"\n" in text and b"\0" not in text[:4096]
    return (
        text
        if is_usual and (named == "jsonl" or _OBJECT_LINES.match(text, 0, _HEAD_BYTES))
        else None
    )


def is_cut_by_seeking(reading: Reading) -> bool:
    """Whether a worker can reach any batch of this file without reading what comes before it."""
    with reading.file.place.open(reading.file.info) as stream:
        name = _format_of(stream, reading)
        by_line = name == "jsonl" or (name == "text" and reading.rules.text_by == "line")
        return by_line and can_seek(stream, reading)


def _format_of(stream: BinaryIO, reading: Reading) -> FormatName:
    named = reading.rules.format or format_of_name(reading.file.name)
    head = text = b""
    with suppress(DamagedFileError):  # the reader meets it again, and knows whether to skip
        head = next(decompressed_pieces(stream, reading.path, _HEAD_BYTES), b"")
    if what := _NOT_DATA.find(head):
        raise TokenmillError(f"{reading.path} is {what}.")
    if binary := _BINARY.find(head):
        return binary
    if named not in (None, "json", "jsonl"):
        return named
    with suppress(DamagedFileError):
        text = next(text_pieces(stream, reading, _HEAD_BYTES), b"")
    if named is None and head and not _JSON_START.match(text):
        raise TokenmillError(
            f"Neither the name nor the content of {reading.path} tells its format. "
            f"Set format (--format on the command line) to one of {listing(FORMATS)}."
        )
    if named == "jsonl" and reading.rules.format:
        return named
    is_one_value = named == "json" and not _OBJECT_LINES.match(text)
    return "json" if is_one_value or _ARRAY_OR_INDENTED.match(text) else "jsonl"
