"""What a format's reader is asked for, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from tokenmill.batch import too_many_bad_rows
from tokenmill.cells import repaired, to_column

Row = Mapping[str, Any]


@dataclass(frozen=True)
class ReadRules:
    batch_bytes: int
    columns: tuple[str, ...] | None = None  # None reads them all
    max_bad_rows: int = 0
    invalid_text: Literal["replace", "fail"] = "replace"


@dataclass(frozen=True)
class Share:
    """The batches of a file that one worker makes: every `lanes`-th, less those already done."""

    lane: int = 0
    lanes: int = 1
    done: frozenset[int] = frozenset()

    def __contains__(self, number: int) -> bool:
        return number % self.lanes == self.lane and number not in self.done


@dataclass
class Segment:
    """The rows of one file that belong to one batch. Rows are numbered from its start."""

    rules: ReadRules
    number: int
    locate: Callable[[int], str]
    following: int | None = None  # the number of the file's next segment
    size: int = 0  # decompressed bytes
    stored_bytes: int = 0
    length: int = 0  # rows so far, blank ones included
    rows_read: int = 0
    replaced: int = 0
    seen: set[str] = field(default_factory=set)
    problems: list[tuple[int, str]] = field(default_factory=list)
    tables: list[tuple[Any, dict[str, pa.Array]]] = field(default_factory=list)

    def add_rows(self, rows: Sequence[Row], numbers: Sequence[int]) -> None:
        self.rows_read += len(rows)
        if self.number == 0 or self.rules.columns is None:
            self.seen.update(*rows)
        try:
            columns = self._columns(rows)
        except UnicodeEncodeError:
            rows, numbers = self._repair(rows, numbers)
            columns = self._columns(rows)
        self.tables.append((np.asarray(numbers, np.uint32), columns))

    def add_bad_row(self, number: int, cause: str) -> None:
        self.rows_read += 1
        self._note_problem(number, cause)

    def _note_problem(self, number: int, cause: str) -> None:
        if len(self.problems) >= self.rules.max_bad_rows:
            raise too_many_bad_rows(self.locate(number), cause, self.rules.max_bad_rows)
        self.problems.append((number, cause))

    def _names(self) -> Sequence[str]:
        return sorted(self.seen) if self.rules.columns is None else self.rules.columns

    def _columns(self, rows: Sequence[Row]) -> dict[str, pa.Array]:
        return {name: to_column([row.get(name) for row in rows]) for name in self._names()}

    def _repair(self, rows: Sequence[Row], numbers: Sequence[int]) -> tuple[list[Row], list[int]]:
        kept_rows: list[Row] = []
        kept_numbers, names = [], self._names()
        for row, number in zip(rows, numbers, strict=True):
            cells, count = repaired([row.get(name) for name in names])
            if count and self.rules.invalid_text == "fail":
                self._note_problem(number, "the text holds half of a surrogate pair")
                continue
            self.replaced += count
            kept_rows.append(dict(zip(names, cells, strict=True)))
            kept_numbers.append(number)
        return kept_rows, kept_numbers
