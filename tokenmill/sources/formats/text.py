"""Plain text, as rows with the one column `text`."""

from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from tokenmill.cells import SURROGATE
from tokenmill.sources.formats import characters
from tokenmill.sources.formats.lines import read_lines
from tokenmill.sources.formats.records import Bad, Record, read_records
from tokenmill.sources.segment import Reading, Segment


def read_text(stream: BinaryIO, reading: Reading) -> Iterator[Segment]:
    if reading.rules.text_by == "line":
        return read_lines(stream, reading, _parse_lines)
    return read_records(_passages(stream, reading), stream, reading, "line")


def _parse_lines(lines: list[bytes], segment: Segment) -> None:
    rows, numbers = [], []
    for number, line in enumerate(lines, segment.length):
        try:
            text = line.decode().lstrip(characters.BOM).rstrip("\r\n")
        except UnicodeDecodeError:
            segment.add_bad_row(number, characters.NOT_UTF8)
            continue
        rows.append({"text": "" if text.isspace() else text.replace("\r", "\n")})
        numbers.append(number)
    segment.add_rows(rows, numbers)


def _passages(stream: BinaryIO, reading: Reading) -> Iterator[Record]:
    """The whole file, or each run of lines between blank ones."""
    by = reading.rules.text_by
    lines: list[str] = []
    size = 0
    for number, line in enumerate(chain(characters.text_lines(stream, reading), [""])):
        if line and (by == "file" or not line.isspace()):
            lines.append(line)
            size += len(line)
            if size > characters.MAX_RECORD_BYTES:
                raise characters.too_long(reading.path, by, "Set text_by to line or paragraph")
        elif lines or by == "file":
            text = "".join(lines) if by == "file" else "".join(lines).removesuffix("\n")
            is_utf8 = text.isascii() or not SURROGATE.search(text)
            yield number - len(lines), {"text": text} if is_utf8 else Bad(characters.NOT_UTF8), size
            lines, size = [], 0
