"""Compare the sketches of MinHash signatures."""

import numpy as np

from tokenmill.curation.kernels.characters import Integers
from tokenmill.curation.kernels.compiling import kernel, subroutine
from tokenmill.curation.similarity import MINIMA, RECENT, SKETCH_WIDTH

_LOW_BITS = np.uint64(0x1111111111111111)  # one for each minimum in a number of a sketch
_LOW_HALVES = np.uint64(0x0F0F0F0F0F0F0F0F)
_LOW_BYTES = np.uint64(0x00FF00FF00FF00FF)


@kernel
def count_matches(ours: Integers, rows: Integers, theirs: Integers, others: Integers) -> Integers:
    """For each pair of a row and another, count the places in which their sketches agree."""
    found = np.empty_like(rows)
    for pair in range(len(rows)):
        found[pair] = _matches(ours, rows[pair], theirs, others[pair])
    return found


@subroutine
def _matches(ours: Integers, row: int, theirs: Integers, other: int) -> int:
    counts = np.uint64(0)  # Each of its bytes counts the differences in two places of every number.
    for number in range(SKETCH_WIDTH):
        bits = np.uint64(ours[np.uint64(row), number] ^ theirs[np.uint64(other), number])
        bits |= bits >> np.uint64(2)
        bits = (bits | bits >> np.uint64(1)) & _LOW_BITS
        counts += (bits + (bits >> np.uint64(4))) & _LOW_HALVES
    counts = (counts + (counts >> np.uint64(8))) & _LOW_BYTES
    return int(MINIMA - np.int64(counts * np.uint64(0x0001000100010001) >> np.uint64(48)))


@kernel
def keep_in_order(
    positions: Integers,
    similar: Integers,
    sketches: Integers,
    earlier: Integers,
    recent: Integers,
    least: int,
) -> Integers:
    """Give each document the position of a kept one that it is similar to, or else its own.

    It looks among the positions in its row of `similar`, up to a negative one, and then at the last
    RECENT that were kept. Those kept before this call are `earlier`, and `recent` has the sketches
    of the last of them.
    """
    originals, kept, count = np.empty_like(positions), np.empty_like(positions), 0
    for row in range(len(positions)):
        original = own = positions[row]
        for place in range(similar.shape[1]):
            other = similar[row, place]
            if other < 0:
                break
            if _holds(earlier, other) or _was_kept(positions, originals, row, other):
                original = other
                break
        for back in range(1, min(RECENT, count + len(recent)) + 1):
            if original != own:
                break
            if back <= count and _matches(sketches, row, sketches, kept[count - back]) >= least:
                original = positions[kept[count - back]]
            elif (
                back > count
                and _matches(sketches, row, recent, len(recent) + count - back) >= least
            ):
                original = earlier[count - back]
        originals[row], kept[count] = original, row
        count += original == own
    return originals


@subroutine
def _was_kept(positions: Integers, originals: Integers, count: int, position: int) -> bool:
    at = _place(positions, count, position)
    return bool(at < count and positions[at] == position == originals[at])


@subroutine
def _holds(rising: Integers, value: int) -> bool:
    at = _place(rising, len(rising), value)
    return bool(at < len(rising) and rising[at] == value)


@subroutine
def _place(rising: Integers, count: int, value: int) -> int:
    """This is `searchsorted` on the first `count` numbers."""
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if rising[middle] < value else (low, middle)
    return low


def plain_matches(ours: Integers, theirs: Integers) -> int:
    """This is the reference for one pair of `count_matches`."""
    return sum(a == b for a, b in zip(ours.tobytes().hex(), theirs.tobytes().hex(), strict=True))


def plain_originals(
    positions: Integers, similar: Integers, sketches: Integers, least: int
) -> list[int]:
    """This is the reference for `keep_in_order`, where nothing was kept before."""
    kept, originals = dict[int, Integers](), []
    for position, known, sketch in zip(positions.tolist(), similar.tolist(), sketches, strict=True):
        recent = list(kept)[::-1][:RECENT]
        found = [each for each in known if each in kept]
        found += [each for each in recent if plain_matches(sketch, kept[each]) >= least]
        originals.append(found[0] if found else position)
        if not found:
            kept[position] = sketch
    return originals
