"""Give the kernels of near-dedup any bytes, and compare them with their plain references."""

from random import Random

import numpy as np

from tests.fuzz.kernels import hostile_rows
from tests.kernels.comparing import as_text, column_of
from tests.kernels.minhash_plain import plain_signature
from tests.kernels.test_minhash import check_sketches
from tests.kernels.words_plain import plain_word_hashes
from tokenmill.curation.kernels.minhash import signatures
from tokenmill.curation.kernels.words import word_hashes
from tokenmill.curation.similarity import SHINGLE_WORDS, bands


class MinHash:
    def __init__(self, folder):
        self(Random(0))  # Compiling takes longer than a case may.

    def __call__(self, rng):
        rows, ranges = hostile_rows(rng), bands(rng.uniform(0.5, 1))
        words, bounds = word_hashes(column_of(rows))
        for at, signature in enumerate(signatures(column_of(rows), ranges)):
            text, row_words = as_text(rows[at]), words[bounds[at] : bounds[at + 1]]
            assert row_words.tolist() == plain_word_hashes(text).tolist()
            # A short text is signed by its bytes, and the reference cannot be given broken ones.
            if len(row_words) >= SHINGLE_WORDS or text.encode() == rows[at]:
                assert signature.tolist() == plain_signature(text, ranges)
        check_sketches(np.random.default_rng(rng.getrandbits(64)), rng.randrange(12))
