"""The account of what became of every row."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Ledger(msgspec.Struct, frozen=True, kw_only=True):
    """`rows_read + rows_added == documents + sum(dropped.values())` once a batch is written."""

    rows_read: Count = 0
    rows_added: Count = 0
    documents: Count = 0
    tokens: Count = 0
    dropped: dict[str, Count] = {}  # rows, by reason
    changes: dict[str, Count] = {}  # what was altered in rows that were kept

    @property
    def rows_left(self) -> int:
        return self.rows_read + self.rows_added - sum(self.dropped.values())

    def __add__(self, other: "Ledger") -> "Ledger":
        return Ledger(
            rows_read=self.rows_read + other.rows_read,
            rows_added=self.rows_added + other.rows_added,
            documents=self.documents + other.documents,
            tokens=self.tokens + other.tokens,
            dropped=_added(self.dropped, other.dropped),
            changes=_added(self.changes, other.changes),
        )


def total(ledgers: Iterable[Ledger]) -> Ledger:
    return sum(ledgers, Ledger())


def _added(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    return dict(sorted((Counter(first) + Counter(second)).items()))
