"""JSON Lines: one object on each line."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from tokenmill.cells import repaired
from tokenmill.sources.files import InputFile
from tokenmill.sources.lines import read_lines
from tokenmill.sources.segment import ReadRules, Segment, Share
from tokenmill.wording import excerpt

_decode = msgspec.json.Decoder(dict).decode
_REFUSED = (msgspec.MsgspecError, UnicodeDecodeError, RecursionError)

# Python refuses to convert very long integers; as text they reach a template unchanged.
LENIENT = json.JSONDecoder(strict=False, parse_int=lambda n: int(n) if len(n) < 4000 else n)


def read_jsonl(file: InputFile, rules: ReadRules, share: Share) -> Iterator[Segment]:
    return read_lines(file, rules, share, _parse)


def _parse(lines: list[bytes], segment: Segment) -> None:
    first = segment.length
    try:
        rows = list(map(_decode, lines))
    except _REFUSED:
        _parse_one_by_one(lines, segment)
    else:
        segment.add_rows(rows, range(first, first + len(lines)))


def _parse_one_by_one(lines: list[bytes], segment: Segment) -> None:
    rows, numbers = [], []
    row: dict[Any, Any] | None
    for number, line in enumerate(lines, segment.length):
        try:
            row = _decode(line)
        except _REFUSED:
            try:
                row = _parse_leniently(line, segment.rules.columns)
            except ValueError as error:
                segment.add_bad_row(number, str(error))
                continue
        if row is not None:
            rows.append(row)
            numbers.append(number)
    segment.add_rows(rows, numbers)


def _parse_leniently(line: bytes, columns: tuple[str, ...] | None) -> dict[Any, Any] | None:
    """Take all that Python's `json.dumps` writes, and any bytes in fields that go unused."""
    text = line.decode(errors="surrogateescape").lstrip("\ufeff").strip()
    if not text:
        return None
    try:
        row = LENIENT.decode(text)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        raise ValueError(
            f"it is not valid JSON ({problem} at character {error.pos + 1}): {excerpt(text, 60)}"
        ) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(row, dict):
        raise ValueError(f"it is not a JSON object: {excerpt(text, 60)}")
    try:
        line.decode()
    except UnicodeDecodeError as error:
        if repaired(row if columns is None else [row.get(name) for name in columns])[1]:
            raise ValueError(
                f"byte {error.start + 1} is not UTF-8; save the file as UTF-8"
            ) from None
    return row
