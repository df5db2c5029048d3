"""Measure texts for FineWeb's rules. `tests/kernels/fineweb_plain.py` says what each measure is."""

import numpy as np
import pyarrow as pa

from tokenmill.curation.kernels import ENGLISH, Splitter
from tokenmill.curation.kernels import texts as text
from tokenmill.curation.kernels.characters import Integers
from tokenmill.curation.kernels.compiling import kernel
from tokenmill.curation.kernels.splitting import words_of
from tokenmill.curation.kernels.texts import Measures, Pieces, Texts, Traits
from tokenmill.curation.kernels.traits import TRAITS
from tokenmill.curation.kernels.unicode import TERMINAL

# The kernel fills its columns in this order.
_NAMES = (
    *("lines", "punctuated_lines", "short_lines", "duplicate_line_characters"),
    *("newlines", "other_characters", "words"),
)
_NEWLINES, _WORDS = _NAMES.index("newlines"), _NAMES.index("words")


def measures(
    column: pa.Array, short_line_length: int, words_a_newline: int, splitter: Splitter = ENGLISH
) -> Measures:
    """Words are counted only up to `words_a_newline` for each newline."""

    def measure(texts: Texts, table: Integers) -> None:
        _measure(texts, TRAITS, short_line_length, words_a_newline, Pieces.of(texts), table)
        # White space alone shows that most texts have enough, and splitting them costs far more.
        enough = words_a_newline * table[:, _NEWLINES]
        if len(doubtful_rows := np.flatnonzero(table[:, _WORDS] < enough)):
            words = words_of(texts, splitter, doubtful_rows)
            table[doubtful_rows, _WORDS] = np.minimum(np.diff(words.bounds), enough[doubtful_rows])

    return text.measured(column, _NAMES, measure)


@kernel
def _measure(
    texts: Texts,
    traits: Traits,
    short_line_length: int,
    words_a_newline: int,
    pieces: Pieces,
    table: Integers,
) -> None:
    codes = texts.codes
    for row in range(len(table)):
        counts, start, stop = table[row], texts.bounds[row], texts.bounds[row + 1]
        at, lines, newlines = start, 0, 0
        while at < stop:
            end = text.next_of(codes, at, stop, text.NEWLINE)
            if text.spaced_words(codes, traits, at, end, 1):
                pieces.hashes[lines] = text.line_hash(codes, at, end)
                pieces.lengths[lines] = end - at
                lines += 1
                counts[1] += text.traits_at(codes, traits, end - 1) & TERMINAL != 0
                counts[2] += end - at <= short_line_length
            at, newlines = end + 1, newlines + (end < stop)
        counts[0], counts[3] = lines, text.duplicates(pieces, lines)[1]
        counts[4], counts[5] = newlines, stop - start - newlines
        counts[6] = text.spaced_words(codes, traits, start, stop, words_a_newline * newlines)
