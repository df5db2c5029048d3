"""Which hashes to drop, given tables of them. Nothing here touches a file.

A table has one column for each example, and these rows.
"""

import numpy as np
from numpy.typing import NDArray

HIGH, LOW, VARIANT, SOURCE, REPEAT, PLACE = ROWS = range(6)  # PLACE follows source order
EXCLUDING = 0  # the SOURCE of another dataset's examples; a dataset's own count from 1
Table = NDArray[np.uint64]


def find_duplicates(table: Table) -> NDArray[np.bool_]:
    """Those that an earlier source has, or that come earlier in the same repeat of their source.

    What it finds in a part of a table, it would also find in the whole.
    """
    suspects = _sharing_a_hash(table)
    suspects = suspects[table[SOURCE, suspects] != EXCLUDING]
    order, first = _grouped(table, suspects, [HIGH, LOW, VARIANT], then_by=PLACE)
    some, is_known = table[:, order], first < np.arange(len(order))
    is_repeated = (some[SOURCE] == some[SOURCE, first]) & ~_equals_previous(some[[SOURCE, REPEAT]])
    return _marked(table, order[is_known & ~is_repeated])


def find_excluded(table: Table) -> NDArray[np.bool_]:
    """Those that say what an example of another dataset says, however they are trained."""
    order, first = _grouped(table, _sharing_a_hash(table), [HIGH, LOW], then_by=SOURCE)
    is_other = table[SOURCE, order] == EXCLUDING
    return _marked(table, order[is_other[first] & ~is_other])


def _grouped(
    table: Table, examples: NDArray[np.int64], by: list[int], then_by: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The examples with equal ones together, and for each the place where its group starts."""
    some = table[:, examples]
    order = np.lexsort(some[[then_by, *reversed(by)]])
    is_known = _equals_previous(some[by][:, order])
    return examples[order], np.maximum.accumulate(np.where(is_known, 0, np.arange(len(order))))


def _sharing_a_hash(table: Table) -> NDArray[np.int64]:
    """One quick sort rules out most examples, before the slow one by several keys."""
    order = np.argsort(table[HIGH])
    is_known = _equals_previous(table[HIGH, order][None])
    return order[is_known | np.roll(is_known, -1)]


def _equals_previous(rows: Table) -> NDArray[np.bool_]:
    equal = np.zeros(rows.shape[1], bool)
    equal[1:] = (rows[:, 1:] == rows[:, :-1]).all(axis=0)
    return equal


def _marked(table: Table, examples: NDArray[np.int64]) -> NDArray[np.bool_]:
    marks = np.zeros(table.shape[1], bool)
    marks[examples] = True
    return marks
