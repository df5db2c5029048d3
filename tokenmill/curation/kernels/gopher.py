"""Measure texts for Gopher's rules. `tests/kernels/gopher_plain.py` says what each measure is."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.curation.kernels import ENGLISH, Splitter
from tokenmill.curation.kernels import texts as text
from tokenmill.curation.kernels.characters import Bytes, Integers, as_int
from tokenmill.curation.kernels.compiling import kernel, subroutine
from tokenmill.curation.kernels.splitting import Words, word_hash, words_of
from tokenmill.curation.kernels.texts import (
    DOT,
    NEWLINE,
    Codes,
    Hashes,
    Measures,
    Pieces,
    Slots,
    Texts,
    Traits,
    code_at,
)
from tokenmill.curation.kernels.traits import SOLID, TRAITS
from tokenmill.curation.kernels.unicode import LETTER

TOP_SIZES, REPEATED_SIZES = range(2, 5), range(5, 11)
# The kernels fill their columns in this order.
_QUALITY = (
    *("words", "real_words", "real_word_characters", "words_with_letters", "stop_words"),
    *("hashes", "ellipses", "lines", "bullet_lines", "ellipsis_lines"),
)
_REPETITION = (
    *("characters", "paragraphs", "duplicate_paragraphs", "duplicate_paragraph_characters"),
    *("lines", "duplicate_lines", "duplicate_line_characters"),
    *(f"top_{size}gram" for size in TOP_SIZES),
    *(f"repeated_{size}grams" for size in REPEATED_SIZES),
)
_BIGRAM_COLUMN = _REPETITION.index("top_2gram")
_LONGEST_TOP, _LONGEST_GRAM = TOP_SIZES[-1], REPEATED_SIZES[-1]
_HASH, _ELLIPSIS, _BULLET, _HYPHEN = map(ord, "#…•-")


class _Grams(NamedTuple):
    """Room for the n-grams of one text. An n-gram is known by the place of its first word."""

    places: Slots  # of those that may be repeated, in order
    links: Slots  # to the first equal one, which itself holds minus the number of them
    is_seen: Bytes
    slots: Slots
    salt: np.uint64


def quality(
    column: pa.Array, stop_words: Collection[str], enough: int, splitter: Splitter = ENGLISH
) -> Measures:
    """Measure each text for the quality rules. Stop words are counted only up to `enough`."""
    wanted = np.array(sorted(set(map(word_hash, stop_words))), np.uint64)

    def measure(texts: Texts, table: Integers) -> None:
        found_in = np.full(len(wanted), -1, np.int64)
        _measure_quality(texts, TRAITS, words_of(texts, splitter), wanted, enough, found_in, table)

    return text.measured(column, _QUALITY, measure)


def repetition(column: pa.Array, splitter: Splitter = ENGLISH) -> Measures:
    def measure(texts: Texts, table: Integers) -> None:
        _measure_pieces(texts, TRAITS, Pieces.of(texts), table)
        words = words_of(texts, splitter)
        most = int(np.diff(words.bounds).max(initial=0))
        places, links = np.empty(most, np.int32), np.empty(most, np.int32)
        grams = _Grams(places, links, np.empty(most, np.uint8), text.slots_for(most), text.SALT)
        _measure_grams(words, grams, table)

    return text.measured(column, _REPETITION, measure)


@kernel
def _measure_quality(
    texts: Texts,
    traits: Traits,
    words: Words,
    stop_words: Hashes,
    enough: int,
    found_in: Integers,
    table: Integers,
) -> None:
    for row in range(len(table)):
        counts, first, end = table[row], words.bounds[row], words.bounds[row + 1]
        counts[0] = end - first
        counts[1], counts[2], counts[3] = _count_words(words, first, end)
        while first < end and counts[4] < enough:
            which = _place_in(stop_words, words.hashes[first])
            if which >= 0 and found_in[which] != row:
                found_in[which], counts[4] = row, counts[4] + 1
            first += 1
        start, stop = texts.bounds[row], texts.bounds[row + 1]
        counts[5], counts[6] = _count_symbols(texts.codes, start, stop)
        counts[7], counts[8], counts[9] = _count_lines(texts.codes, traits, start, stop)


@subroutine
def _count_words(words: Words, first: int, end: int) -> tuple[int, int, int]:
    real = characters = with_letters = 0
    for at in range(np.uint64(first), np.uint64(end)):
        is_real = words.traits[at] & SOLID != 0
        real, characters = real + is_real, characters + is_real * words.lengths[at]
        with_letters += words.traits[at] & LETTER != 0
    return real, characters, with_letters


@subroutine
def _place_in(ordered: Hashes, key: Any) -> int:
    low, high = 0, len(ordered)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ordered[middle] < key else (low, middle)
    return low if low < len(ordered) and ordered[low] == key else -1


@subroutine
def _count_symbols(codes: Codes, start: int, stop: int) -> tuple[int, int]:
    hashes = ellipses = dot_pairs = 0
    for at in range(start, stop):
        hashes += code_at(codes, at) == _HASH
        ellipses += code_at(codes, at) == _ELLIPSIS
    for at in range(start + 1, stop):
        dot_pairs += (code_at(codes, at - 1) == DOT) & (code_at(codes, at) == DOT)
    dots = 0
    for at in range(start, stop if dot_pairs else start):  # Only this loop is slow.
        dots = dots + 1 if code_at(codes, at) == DOT else 0
        if dots == 3:
            ellipses, dots = ellipses + 1, 0
    return hashes, ellipses


@subroutine
def _count_lines(codes: Codes, traits: Traits, at: int, stop: int) -> tuple[int, int, int]:
    lines = bullets = unfinished = 0
    while at < stop:
        end, following = text.next_break(codes, traits, at, stop)
        at, end = text.trimmed(codes, traits, at, end)
        if at < end:
            bullets += code_at(codes, at) in (_BULLET, _HYPHEN)
            unfinished += codes[end - 1] == _ELLIPSIS or text.ends_in_three_dots(codes, at, end)
        lines, at = lines + 1, following
    return lines, bullets, unfinished


@kernel
def _measure_pieces(texts: Texts, traits: Traits, pieces: Pieces, table: Integers) -> None:
    for row in range(len(table)):
        counts, start, stop = table[row], texts.bounds[row], texts.bounds[row + 1]
        first, end = text.trimmed(texts.codes, traits, start, stop)
        counts[0] = stop - start
        counts[1] = _cut(texts.codes, first, end, 2, pieces)
        counts[2], counts[3] = text.duplicates(pieces, counts[1])
        counts[4] = _cut(texts.codes, start, stop, 1, pieces)
        counts[5], counts[6] = text.duplicates(pieces, counts[4])


@subroutine
def _cut(codes: Codes, start: int, stop: int, least_newlines: int, pieces: Pieces) -> int:
    count, at = 0, start
    while True:
        at = end = text.next_of(codes, at, stop, NEWLINE)
        while at < stop and code_at(codes, at) == NEWLINE:
            at += 1
        if end == stop and not count:
            return 1  # A lone piece needs no hash.
        if end == stop or at - end >= least_newlines:
            pieces.hashes[count] = text.line_hash(codes, start, end)
            pieces.lengths[count] = end - start
            count, start = count + 1, at
        if end == stop:
            return count


@kernel
def _measure_grams(words: Words, grams: _Grams, table: Integers) -> None:
    """The words' hashes become those of longer and longer n-grams, in place."""
    for row in range(len(table)):
        first, end = words.bounds[row], words.bounds[row + 1]
        keys, lengths, count = words.hashes[first:end], words.lengths[first:end], end - first
        for at in range(count):
            grams.places[at], grams.links[at] = at, -2
        for size in range(2, min(_LONGEST_GRAM, end - first) + 1):
            count = _lengthen(keys, grams, count)
            _link(keys, grams, count)
            if size <= _LONGEST_TOP:
                table[row, _BIGRAM_COLUMN + size - 2] = _top(lengths, grams, count, size)
            else:
                table[row, _BIGRAM_COLUMN + size - 2] = _repeated(lengths, grams, count, size)


@subroutine
def _lengthen(keys: Hashes, grams: _Grams, count: int) -> int:
    """An n-gram can be repeated only if both of the shorter ones in it are. That leaves few."""
    kept = 0
    for number in range(count - 1):
        at, following = np.uint64(grams.places[number]), np.uint64(grams.places[number + 1])
        keys[at] = text.mixed_in(text.mixed_in(text.SEED, keys[at]), keys[following])
        are_repeated = (grams.links[at] != -1) & (grams.links[following] != -1)
        grams.places[np.uint64(kept)] = at
        kept += are_repeated & (following == at + np.uint64(1))
    return kept


@subroutine
def _link(keys: Hashes, grams: _Grams, count: int) -> None:
    bits = text.cleared(grams.slots, count)
    for number in range(count):
        at = as_int(grams.places[number])
        first = text.first_equal(grams.slots, bits, grams.salt, keys, at)
        grams.links[np.uint64(at)] = 0 if first == at else first
        grams.links[np.uint64(first)] -= 1


@subroutine
def _top(lengths: Slots, grams: _Grams, count: int, size: int) -> int:
    best, most = 0, 1
    for number in range(count):
        at = as_int(grams.places[number])
        if -grams.links[np.uint64(at)] > most:
            best, most = at, -grams.links[at]
    return most * (_length(lengths, best, size) + size - 1)


@subroutine
def _repeated(lengths: Slots, grams: _Grams, count: int, size: int) -> int:
    characters = counted_to = 0
    for number in range(count):
        at = as_int(grams.places[number])
        first = at if grams.links[at] < 0 else as_int(grams.links[at])
        grams.is_seen[at] = False
        if at >= counted_to and grams.is_seen[first]:
            characters, counted_to = characters + _length(lengths, at, size), at + size
        elif at >= counted_to:
            grams.is_seen[first] = True
    return characters


@subroutine
def _length(lengths: Slots, first: int, size: int) -> int:
    total = 0
    for at in range(first, first + size):
        total += lengths[at]
    return total
