"""JSON that is not one object to a line: an array, or objects that span lines. It is streamed."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from tokenmill.cells import SURROGATE
from tokenmill.errors import TokenmillError
from tokenmill.sources.compression import damaged_file
from tokenmill.sources.formats import characters
from tokenmill.sources.formats.jsonl import LENIENT, problem_of
from tokenmill.sources.formats.records import (
    Bad,
    Record,
    as_row,
    if_utf8,
    read_records,
    rows_of_table,
)
from tokenmill.sources.segment import Reading, Segment
from tokenmill.wording import excerpt

_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_LONGEST_TOKEN = 16  # an error this near the end of the text may only mean that more is to come


def read_json(stream: BinaryIO, reading: Reading) -> Iterator[Segment]:
    return read_records(_records(_Scanner(stream, reading), reading), stream, reading, "item")


def _records(scanner: "_Scanner", reading: Reading) -> Iterator[Record]:
    for number, (item, size, is_utf8) in enumerate(_items(scanner, reading)):
        row = as_row(item)
        yield number, row if is_utf8 or isinstance(row, Bad) else if_utf8(row, reading), size


def _items(scanner: "_Scanner", reading: Reading) -> Iterator[tuple[Any, int, bool]]:
    if scanner.take("["):
        is_open = not scanner.take("]")
        while is_open:
            yield scanner.value()
            is_open = scanner.take(",")
            if not is_open and not scanner.take("]"):
                raise scanner.failure("expecting ',' or ']'")
        if scanner.peek():
            raise scanner.failure("more follows the array; each line should be an object")
    elif scanner.peek():
        first, size, is_utf8 = scanner.value()
        rows = [first] if scanner.peek() else rows_of_table(first, reading)
        yield from ((row, size // len(rows), is_utf8) for row in rows)
        while scanner.peek():
            yield scanner.value()


class _Scanner:
    def __init__(self, stream: BinaryIO, reading: Reading) -> None:
        self._pieces, self._path = characters.text_pieces(stream, reading), reading.path
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._text, self._at, self._lines_before, self._is_utf8 = "", 0, 0, True

    def peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> tuple[Any, int, bool]:
        """The next value, its size, and whether its bytes were UTF-8."""
        self.peek()
        while True:
            try:
                value, end = LENIENT.raw_decode(self._text, self._at)
            except RecursionError:
                raise self.failure("it is nested too deeply") from None
            except json.JSONDecodeError as error:
                is_near_end = error.pos + _LONGEST_TOKEN > len(self._text)
                if (is_near_end or "Unterminated" in error.msg) and self._read_more():
                    continue
                self._at = len(self._text) if "Unterminated" in error.msg else error.pos
                raise self.failure(problem_of(error)) from None
            if end < len(self._text) or not self._read_more():
                start, self._at = self._at, end
                return (
                    value,
                    end - start,
                    self._is_utf8 or not SURROGATE.search(self._text, start, end),
                )

    def failure(self, problem: str) -> TokenmillError:
        if self._at >= len(self._text):
            return damaged_file(self._path, "the JSON ends before it is complete")
        found = excerpt(self._text[self._at : self._at + 30].partition("\n")[0])
        return TokenmillError(
            f"{self._place()}: it is not valid JSON ({problem}) at {found}. Fix the file."
        )

    def _place(self) -> str:
        line = self._lines_before + self._text.count("\n", 0, self._at) + 1
        return f"{self._path}, line {line}"

    def _read_more(self) -> bool:
        """At least doubles what is unread, so that a long value is not parsed over and over."""
        unread = len(self._text) - self._at
        if unread > characters.MAX_RECORD_BYTES:
            raise characters.too_long(self._place(), "value")
        more = ""
        for piece in self._pieces:
            more += self._decoder.decode(piece)
            if len(more) > unread:
                break
        if more:
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
            self._is_utf8 = self._text.isascii() or not SURROGATE.search(self._text)
        return bool(more)
