"""The shape of a MinHash signature, and what a threshold on Jaccard similarity means for it.

A text's shingles are its runs of five words. Each of 512 hash functions takes its minimum over
them, and two texts share a minimum with a chance that equals their similarity. A signature holds
two digests of the minima: band keys, which find candidates, and a sketch, which verifies them.
"""

from math import ceil, floor, log

SHINGLE_WORDS = 5
# The estimate's error shrinks with the root of this. With the usual 112 minima, one in 3,500 pairs
# at 0.65 would pass for 0.8. With these, it is one in 10^12.
MINIMA = 512
SKETCH_BITS = 4  # of each minimum
SKETCH_WIDTH = MINIMA * SKETCH_BITS // 64
_SHORT_BANDS, _LONG_BANDS = 20, 11
KEYS = _SHORT_BANDS + _LONG_BANDS + 1
RECENT = 256  # A document that its candidates do not settle is compared with this many more.
_CHANCE_A_BAND = 1 / 6  # at the threshold, where some short band then matches for 97% of pairs


def bands(threshold: float) -> list[tuple[int, int]]:
    """Give the range of minima that makes each key.

    Short bands are as long as still finds the pairs at the threshold. Where thousands of texts are
    somewhat alike, they share those, and the long bands pick out the closest. The last band has all
    the minima, so that equal texts always find each other.
    """
    most = MINIMA // _SHORT_BANDS
    size = min(floor(log(_CHANCE_A_BAND) / log(threshold)), most) if threshold < 1 else most
    long = min(2 * size, MINIMA // _LONG_BANDS)
    return [
        *((n * size, (n + 1) * size) for n in range(_SHORT_BANDS)),
        *((MINIMA - (n + 1) * long, MINIMA - n * long) for n in range(_LONG_BANDS)),
        (0, MINIMA),
    ]


def least_matches(threshold: float) -> int:
    """Count the places in which two sketches agree, on average, for texts that are this similar."""
    by_chance = (1 - threshold) / (1 << SKETCH_BITS)
    return ceil(MINIMA * (threshold + by_chance))
