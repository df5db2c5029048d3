"""What `kernels/overlap.py` finds, in plain Python and without hashes."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

Run = tuple[str, ...]


class Sought(NamedTuple):
    """What one test set puts in the index."""

    runs: Collection[Run]  # These match anywhere in a text.
    alone: Collection[Run]  # These match only a text that has no other word.


class Overlap(NamedTuple):
    start: int
    length: int
    sets: set[int]


def find_overlap(words: Sequence[str], test_sets: Sequence[Sought]) -> Overlap | None:
    """Give the earliest and then longest match, and all the test sets that match anywhere."""
    found = [
        (start, start - stop, number)
        for number, sought in enumerate(test_sets)
        for start in range(len(words))
        for stop in range(start + 1, len(words) + 1)
        if (run := tuple(words[start:stop])) in sought.runs
        or (len(run) == len(words) and run in sought.alone)
    ]
    if not found:
        return None
    start, shortness, _ = min(found)
    return Overlap(start, -shortness, {number for _, _, number in found})
