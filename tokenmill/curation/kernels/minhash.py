"""Make the MinHash signatures that `similarity` describes.

Hashing every shingle once for each minimum would take most of the time. Instead, each round hashes
every shingle once, and offers it to the one minimum that the hash picks. An earlier round always
wins, so the rounds can stop once every minimum has an offer: for a long text, after the first.
Dahlgaard, Knudsen and Thorup call this fast similarity sketching.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from tokenmill.curation.kernels.characters import Bytes, Integers, text_arrays
from tokenmill.curation.kernels.compiling import kernel, subroutine
from tokenmill.curation.kernels.words import hash_words, mix, plain_word_hashes
from tokenmill.curation.similarity import (
    KEYS,
    MINIMA,
    SHINGLE_WORDS,
    SKETCH_BITS,
    SKETCH_WIDTH,
)
from tokenmill.hashing import GOLDEN, Keys, hashed, mixed

Bands = list[tuple[int, int]]

_ROUNDS = 32  # A minimum that has no offer by then gets a hash function of its own.
_FACTORS = hashed(np.arange(_ROUNDS + MINIMA)) | np.uint64(1)
_MULTIPLIER, _EMPTY = np.uint64(GOLDEN), np.uint64(2**64 - 1)
# The bits of a hash above these pick the minimum. In the offer, the round takes their place.
_OFFER_BITS = 64 - (MINIMA - 1).bit_length()
_SHIFT, _OFFER_MASK = np.uint64(_OFFER_BITS), np.uint64(2**_OFFER_BITS - 1)
_IN_A_NUMBER = 64 // SKETCH_BITS


def signatures(column: pa.Array, bands: Bands) -> Keys:
    """Give a row for each text: its band keys, then its sketch.

    A text that is too short for a shingle has its bytes as its only one, so it matches nothing but
    its exact copies. Without their punctuation, "C++" and "C#" would be the same text.
    """
    data, offsets = text_arrays(column)
    found = np.zeros((len(offsets) - 1, KEYS + SKETCH_WIDTH), np.uint64)
    hashes = np.empty(np.diff(offsets).max(initial=0) + 1, np.uint64)
    _sign(data, offsets, np.array(bands), hashes, np.empty(MINIMA, np.uint64), found)
    return found


@kernel
def _sign(
    data: Bytes, offsets: Integers, bands: Integers, hashes: Keys, minima: Keys, found: Keys
) -> None:
    for row in range(len(found)):
        _find_minima(hashes, _hash_shingles(data, offsets[row], offsets[row + 1], hashes), minima)
        for band in range(KEYS):
            found[row, band] = _key(minima, bands[band, 0], bands[band, 1])
        for number in range(SKETCH_WIDTH):
            found[row, KEYS + number] = _sketched(minima, number * _IN_A_NUMBER)


@subroutine
def _hash_shingles(data: Bytes, start: int, stop: int, hashes: Keys) -> int:
    count = hash_words(data, start, stop, hashes, 0) - SHINGLE_WORDS + 1
    if count < 1:
        value = _MULTIPLIER
        for at in range(start, stop):
            value = mix(value ^ np.uint64(data[at]))
        hashes[0] = value
        return 1
    for first in range(count):
        value = np.uint64(0)
        for word in range(SHINGLE_WORDS):
            value = value * _MULTIPLIER + hashes[np.uint64(first + word)]
        hashes[np.uint64(first)] = mix(value)
    return count


@subroutine
def _find_minima(shingles: Keys, count: int, minima: Keys) -> None:
    for n in range(MINIMA):
        minima[n] = _EMPTY
    empty = MINIMA
    for round_ in range(_ROUNDS):
        factor, rank = _FACTORS[round_], np.uint64(round_) << _SHIFT
        for at in range(count):
            value = shingles[np.uint64(at)] * factor
            least = minima[value >> _SHIFT]
            empty -= least == _EMPTY
            minima[value >> _SHIFT] = min(least, rank | value & _OFFER_MASK)
        if not empty:
            return
    for n in range(MINIMA):
        if minima[n] == _EMPTY:
            for at in range(count):
                minima[n] = min(minima[n], shingles[np.uint64(at)] * _FACTORS[_ROUNDS + n])


@subroutine
def _key(minima: Keys, start: int, stop: int) -> np.uint64:
    value = np.uint64(start)
    for n in range(start, stop):
        value = value * _MULTIPLIER + minima[np.uint64(n)]
    return mix(value)


@subroutine
def _sketched(minima: Keys, start: int) -> np.uint64:
    """Pack a few bits of each minimum's hash. Its own high bits are mostly zero."""
    packed = np.uint64(0)
    for place in range(_IN_A_NUMBER):
        value = minima[np.uint64(start + place)] * _MULTIPLIER
        packed |= value >> np.uint64(64 - SKETCH_BITS) << np.uint64(place * SKETCH_BITS)
    return packed


def plain_signature(text: str, bands: Bands) -> list[int]:
    """This is the reference for one row of `signatures`."""
    words = plain_word_hashes(text).tolist()
    runs = zip(*(words[first:] for first in range(SHINGLE_WORDS)), strict=False)
    minima = _plain_minima({_plain_hash(0, run) for run in runs} or {_plain_bytes_hash(text)})
    keys = [_plain_hash(start, minima[start:stop]) for start, stop in bands]
    bits = [each * GOLDEN % 2**64 >> (64 - SKETCH_BITS) for each in minima]
    packed = sum(each << place * SKETCH_BITS for place, each in enumerate(bits))
    sketch = [(packed >> 64 * number) % 2**64 for number in range(SKETCH_WIDTH)]
    return keys + sketch


def _plain_minima(shingles: set[int]) -> list[int]:
    factors, offers = _FACTORS.tolist(), [list[int]() for _ in range(MINIMA)]
    for round_, factor in enumerate(factors[:_ROUNDS]):
        for shingle in shingles:
            n, offer = divmod(shingle * factor % 2**64, 2**_OFFER_BITS)
            offers[n].append(round_ << _OFFER_BITS | offer)
    return [
        min(own or (shingle * factor % 2**64 for shingle in shingles))
        for own, factor in zip(offers, factors[_ROUNDS:], strict=True)
    ]


def _plain_hash(value: int, numbers: Iterable[int]) -> int:
    for number in numbers:
        value = (value * GOLDEN + number) % 2**64
    return int(mixed(np.array([value], np.uint64))[0])


def _plain_bytes_hash(text: str) -> int:
    value = GOLDEN
    for byte in text.encode():
        value = _plain_hash(value ^ byte, ())
    return value
