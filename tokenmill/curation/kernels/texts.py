"""Texts as arrays of code points, and the subroutines that the quality filters share.

Lines, words and runs of words count as equal when their 64-bit hashes are.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.curation.kernels.characters import Bytes, Integers, as_int, decode, text_arrays
from tokenmill.curation.kernels.compiling import kernel, subroutine
from tokenmill.curation.kernels.unicode import LINE_BREAK, SPACE

Codes = NDArray[np.uint32]
Traits = NDArray[np.uint32]
Hashes = NDArray[np.uint64]
Slots = NDArray[np.int32]
Measures = dict[str, Integers]  # Each has a number for each row.

BLOCK = 64  # A loop over so many characters, with no branch in it, becomes a few vector steps.
NEWLINE, RETURN, DOT = map(ord, "\n\r.")
SEED = np.uint64(0x243F6A8885A308D3)
# It decides only where a hash lies in a table. Nobody can then write a text that fills one corner.
SALT = np.uint64(secrets.randbits(64) | 1)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SPARSE_SLOTS = 1 << 15  # A table up to this size is kept nearly empty, which spares second tries.
_PART_BYTES = 1 << 17  # The arrays for so much text stay in the processor's cache.


class Texts(NamedTuple):
    """Row n is `codes[bounds[n] : bounds[n + 1]]`."""

    codes: Codes
    bounds: Integers
    first_row: int = 0  # in the column that they are a part of

    @property
    def rows(self) -> int:
        return len(self.bounds) - 1

    @property
    def longest(self) -> int:
        return int(np.diff(self.bounds).max(initial=0))


def decoded(column: pa.Array) -> Iterator[Texts]:
    """Give the rows in one or more parts. No row may reach 2 GB, since places take 32 bits."""
    data, offsets = text_arrays(column)
    first, rows = 0, len(offsets) - 1
    while True:
        fitting = int(offsets.searchsorted(offsets[first] + _PART_BYTES, "right")) - 1
        end = min(max(fitting, first + 1), rows)
        yield decoded_rows(data, offsets, first, end)
        if (first := end) == rows:
            return


def decoded_rows(data: Bytes, offsets: Integers, first: int, end: int) -> Texts:
    codes = np.empty(offsets[end] - offsets[first], np.uint32)
    bounds = np.zeros(end - first + 1, np.int64)
    _decode_rows(data, offsets[first : end + 1], codes, bounds)
    return Texts(codes[: bounds[-1]], bounds, first)


def measured(
    column: pa.Array, names: Sequence[str], measure: Callable[[Texts, Integers], None]
) -> Measures:
    """`measure` fills a table of zeros, with a row for each text and a column for each name."""
    table, first = np.zeros((len(column), len(names)), np.int64), 0
    for texts in decoded(column):
        measure(texts, table[first : first + texts.rows])
        first += texts.rows
    return dict(zip(names, table.T, strict=True))


def slots_for(most_keys: int) -> Slots:
    """Allocate the hash table that `cleared` empties. Its unused part takes no memory."""
    return np.empty(max(3 * most_keys, _SPARSE_SLOTS), np.int32)


@kernel
def _decode_rows(data: Bytes, offsets: Integers, codes: Codes, bounds: Integers) -> None:
    count = 0
    for row in range(len(offsets) - 1):
        at, stop = offsets[row], offsets[row + 1]
        while at < stop:
            if at + BLOCK <= stop and _copied_ascii(data, at, codes, count):
                at, count = at + BLOCK, count + BLOCK
                continue
            end = min(at + BLOCK, stop)
            while at < end:
                codes[np.uint64(count)], at = decode(data, at, stop)
                count += 1
        bounds[row + 1] = count


@subroutine
def _copied_ascii(data: Bytes, at: int, codes: Codes, count: int) -> bool:
    bits = 0
    for step in range(BLOCK):
        codes[np.uint64(count + step)] = byte = data[np.uint64(at + step)]
        bits |= byte
    return bits < 0x80


@subroutine
def code_at(codes: Codes, at: int) -> int:
    return as_int(codes[np.uint64(at)])


@subroutine
def traits_at(codes: Codes, traits: Traits, at: int) -> int:
    return as_int(traits[codes[np.uint64(at)]])


@subroutine
def trimmed(codes: Codes, traits: Traits, start: int, stop: int) -> tuple[int, int]:
    while start < stop and traits_at(codes, traits, start) & SPACE:
        start += 1
    while start < stop and traits_at(codes, traits, stop - 1) & SPACE:
        stop -= 1
    return start, stop


@subroutine
def next_of(codes: Codes, at: int, stop: int, wanted: int) -> int:
    """Give the place of the next `wanted` character, or else `stop`."""
    while at + BLOCK <= stop and not _block_has(codes, at, wanted, wanted):
        at += BLOCK
    while at < stop and code_at(codes, at) != wanted:
        at += 1
    return at


@subroutine
def _block_has(codes: Codes, start: int, least: int, most: int) -> bool:
    """A range whose `most` is below its `least` goes round through zero."""
    found = False
    for step in range(BLOCK):
        found |= bool(np.uint32(code_at(codes, start + step) - least) <= np.uint32(most - least))
    return found


@subroutine
def next_break(codes: Codes, traits: Traits, at: int, stop: int) -> tuple[int, int]:
    """Tell where the line ends for `str.splitlines`, and where the next one starts."""
    while at < stop and not traits_at(codes, traits, at) & LINE_BREAK:
        while at + BLOCK <= stop and not _block_has(codes, at, 0x7F, 0x1F):
            at += BLOCK  # Printable ASCII holds no break.
        end = min(at + BLOCK, stop)
        while at < end and not traits_at(codes, traits, at) & LINE_BREAK:
            at += 1
    is_pair = at + 1 < stop and code_at(codes, at) == RETURN and code_at(codes, at + 1) == NEWLINE
    return at, at + 1 + is_pair


@subroutine
def ends_in_three_dots(codes: Codes, start: int, stop: int) -> bool:
    at = stop
    while at > start and at > stop - 3 and code_at(codes, at - 1) == DOT:
        at -= 1
    return at == stop - 3


@subroutine
def spaced_words(codes: Codes, traits: Traits, start: int, stop: int, most: int) -> int:
    """Count the words of `str.split`, up to `most`."""
    count, was_space = 0, SPACE
    while start < stop and count < most:
        is_space = traits_at(codes, traits, start) & SPACE
        count, was_space = count + (was_space > is_space), is_space
        start += 1
    return count


@subroutine
def mixed_in(hashed: Any, value: Any) -> Any:
    product = (hashed ^ np.uint64(value)) * _MULTIPLIER
    return product ^ product >> np.uint64(32)


@subroutine
def line_hash(codes: Codes, start: int, stop: int) -> Any:
    hashed = mixed_in(SEED, stop - start)
    while start + 3 <= stop:
        three = code_at(codes, start) | code_at(codes, start + 1) << 21
        hashed = mixed_in(hashed, three | code_at(codes, start + 2) << 42)
        start += 3
    for at in range(start, stop):
        hashed = mixed_in(hashed, code_at(codes, at))
    return hashed


@subroutine
def cleared(slots: Slots, keys: int) -> int:
    """Empty a table for so many keys, and give its size as a power of two."""
    bits = 1
    while 1 << bits < keys + keys // 2 or 1 << bits < min(8 * keys, _SPARSE_SLOTS):
        bits += 1
    for slot in range(1 << bits):
        slots[slot] = -1
    return bits


@subroutine
def first_equal(slots: Slots, bits: int, salt: Any, keys: Hashes, at: int) -> int:
    """Give the place of the first key in the table that equals this one, after adding it."""
    key, last = keys[np.uint64(at)], np.uint64((1 << bits) - 1)
    slot = key * salt >> np.uint64(64 - bits)
    while slots[slot] >= 0:
        if keys[np.uint64(slots[slot])] == key:
            return as_int(slots[slot])
        slot = slot + np.uint64(1) & last
    slots[slot] = at
    return at


class Pieces(NamedTuple):
    """Room for the lines or the paragraphs of one text."""

    hashes: Hashes
    lengths: Slots
    slots: Slots
    salt: np.uint64

    @classmethod
    def of(cls, texts: Texts) -> "Pieces":
        most = texts.longest // 2 + 2  # Only the first and the last can be empty.
        return cls(np.empty(most, np.uint64), np.empty(most, np.int32), slots_for(most), SALT)


@subroutine
def duplicates(pieces: Pieces, count: int) -> tuple[int, int]:
    """Count the pieces that equal an earlier one, and the characters in those."""
    bits, repeats, characters = cleared(pieces.slots, count), 0, 0
    for at in range(count):
        if first_equal(pieces.slots, bits, pieces.salt, pieces.hashes, at) != at:
            repeats, characters = repeats + 1, characters + pieces.lengths[at]
    return repeats, characters
