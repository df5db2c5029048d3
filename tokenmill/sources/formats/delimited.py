"""CSV and TSV with a header. Cells stay text, exactly as typed."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, BinaryIO

from tokenmill.cells import SURROGATE
from tokenmill.errors import TokenmillError
from tokenmill.sources.formats import characters
from tokenmill.sources.formats.records import Bad, Dropped, Record, if_utf8, read_records
from tokenmill.sources.segment import Reading, Row, Segment

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)


def read_csv(stream: BinaryIO, reading: Reading) -> Iterator[Segment]:
    return read_records(_records(stream, reading, usual=","), stream, reading, "line")


def read_tsv(stream: BinaryIO, reading: Reading) -> Iterator[Segment]:
    return read_records(_records(stream, reading, usual="\t"), stream, reading, "line")


def _records(stream: BinaryIO, reading: Reading, usual: str) -> Iterator[Record]:
    # The parser keeps 4 bytes a character. The limit is the process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), characters.MAX_RECORD_BYTES // 4))
    lines = characters.text_lines(stream, reading)
    top = list(islice(lines, _LINES_ABOVE_HEADER + 1))
    above, delimiter = _find_header(top, reading, usual)
    for number, line in enumerate(top[:above]):
        if line.strip(f"{delimiter} \n") and not _EXCEL_HINT.fullmatch(line):
            yield number, Dropped("above_header"), len(line)
    quoting: Any = csv.QUOTE_NONE if reading.rules.quoting is False else csv.QUOTE_MINIMAL
    # A space after every delimiter of the header shows that such spaces are only layout.
    first = "".join(top[above : above + 1])
    is_spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")
    parser = csv.reader(
        chain(top[above:], lines),
        delimiter=delimiter,
        quoting=quoting,
        strict=True,
        skipinitialspace=is_spaced,
    )
    header: list[str] = []
    while True:
        number = above + parser.line_num
        try:
            cells = next(parser, None)
        except csv.Error as error:
            cause = (
                f"its quotes do not pair up by line {above + parser.line_num} ({error}); "
                "if quotes are ordinary text in this file, set quoting to false"
            )
            # Over several lines, there is no telling how many rows it has swallowed.
            if not header or above + parser.line_num > number + 1:
                raise TokenmillError(f"{reading.path}, line {number + 1}: {cause}.") from None
            yield number, Bad(cause), 1
            continue
        if cells is None:
            return
        text = "".join(cells)
        if delimiter == "\t" and reading.rules.quoting is None and "\t" in text and "\n" in text:
            raise TokenmillError(
                f"{reading.path}, line {number + 1}: a quote opens a cell that holds tabs and line "
                "ends, which may be other rows. Set quoting to false if quotes are ordinary text "
                "in this file, or else to true."
            )
        if not text.strip(" \x1a") and not (cells == [""] and len(header) == 1):
            continue
        if header:
            yield number, _row(cells, header, text, reading), len(text) + len(cells)
        else:
            header = _checked_header(cells, reading, number)


def _row(cells: list[str], header: list[str], text: str, reading: Reading) -> Row | Bad | Dropped:
    if len(cells) < len(header) or any(cells[len(header) :]):
        return Bad(
            f"it has {len(cells)} cells, but the header has {len(header)}; a cell that holds the "
            "delimiter needs quotes"
        )
    if len(header) > 1 and header[1] in cells[1] and _names(cells) == header:
        return Dropped("repeated_header")  # as in files joined end to end
    row = dict(zip(header, cells, strict=False))
    return row if text.isascii() or not SURROGATE.search(text) else if_utf8(row, reading)


def _find_header(top: Sequence[str], reading: Reading, usual: str) -> tuple[int, str]:
    """The line and the delimiter that give most of the columns in use; failing that, the first."""
    rules = reading.rules
    hint = _EXCEL_HINT.fullmatch(top[0]) if top else None
    delimiters = rules.delimiter or (hint and hint[1]) or usual + _DELIMITERS
    wanted = {name.casefold() for name in rules.stored_columns or ()}
    best, best_score = (len(top), usual), (-1, 0, 0)
    widest = dict.fromkeys(delimiters, 0)
    for number, line in enumerate(top):
        if (hint and number == 0) or not line.strip(f"{_DELIMITERS} \n"):
            continue
        for delimiter in widest:
            names = list(filter(None, _names(next(csv.reader([line], delimiter=delimiter)))))
            # A title is narrower than its table. A row that merely holds a column's name is not.
            if len(names) > widest[delimiter]:
                widest[delimiter] = len(names)
                found = len(wanted & {name.casefold() for name in names})
                if (score := (found, -number, line.count(delimiter))) > best_score:
                    best, best_score = (number, delimiter), score
    return best


def _names(cells: Sequence[str]) -> list[str]:
    names = [cell.strip(f'{characters.BOM} \t\n\xa0"') for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _checked_header(cells: list[str], reading: Reading, number: int) -> list[str]:
    names, used = _names(cells), reading.rules.stored_columns
    for name in filter(None, names if used is None else used):
        if names.count(name) > 1:
            raise TokenmillError(
                f"{reading.path}, line {number + 1}: two columns are named {name!r}. Rename one."
            )
    return names
