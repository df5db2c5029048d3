"""Classes and foldings of characters, in plain Python. They are the same on every Python.

`characters.py` gives kernels the same answers. The tables are in `unicode.npz`, which
scripts/unicode_data.py writes from the Unicode Character Database 15.0.0. That data is under the
Unicode License, (c) Unicode, Inc.
"""

import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SPACE = 1  # as str.isspace
LINE_BREAK = 1 << 1  # as str.splitlines
LETTER = 1 << 2  # as str.isalpha
UPPER = 1 << 3
LOWER = 1 << 4
NUMBER = 1 << 5  # fractions and Roman numerals too
DIGIT = 1 << 6  # as str.isdecimal
MARK = 1 << 7  # combines with the character before it
PUNCTUATION = 1 << 8
CURRENCY = 1 << 9
PICTURE = 1 << 10  # Unicode's other symbols, such as emoji
TERMINAL = 1 << 11  # ends a sentence
UNSPACED = 1 << 12  # a letter of a script without spaces, such as Chinese, Japanese or Thai
WORD = LETTER | NUMBER | MARK

# Hangul syllables decompose by a formula, into a consonant, a vowel and perhaps a last consonant.
FIRST_SYLLABLE, LAST_SYLLABLE = 0xAC00, 0xD7A3
FIRST_CONSONANT, FIRST_VOWEL, NO_ENDING = 0x1100, 0x1161, 0x11A7
VOWELS, ENDINGS = 21, 28


def _classes(tables: Mapping[str, NDArray[np.uint32]]) -> NDArray[np.uint16]:
    classes = np.zeros(sys.maxunicode + 1, np.uint16)
    for bit, name in {
        SPACE: "SPACE",
        LINE_BREAK: "LINE_BREAK",
        LETTER: "LETTER",
        UPPER: "UPPER",
        LOWER: "LOWER",
        NUMBER: "NUMBER",
        DIGIT: "DIGIT",
        MARK: "MARK",
        PUNCTUATION: "PUNCTUATION",
        CURRENCY: "CURRENCY",
        PICTURE: "PICTURE",
        TERMINAL: "TERMINAL",
        UNSPACED: "UNSPACED",
    }.items():
        for first, last in tables[name].tolist():
            classes[first : last + 1] |= bit
    return classes


def _foldings(tables: Mapping[str, NDArray[np.uint32]]) -> dict[int, list[int]]:
    """A row holds a code point and then its folding, which zeros fill up."""
    return {row[0]: [code for code in row[1:] if code] for row in tables["FOLDINGS"].tolist()}


with np.load(Path(__file__).with_suffix(".npz")) as _tables:
    CLASSES = _classes(_tables)  # by code point
    FOLDINGS = _foldings(_tables)


def is_a(character: str, classes: int) -> bool:
    """Tell whether the character is in any of these classes."""
    return bool(CLASSES.item(ord(character)) & classes)


def fold(character: str) -> str:
    """Give what is left of a character without its case, its accents and its typographic form.

    That is up to three characters: "É" gives "e", "ß" gives "ss", and a Hangul syllable gives its
    letters. Accents and invisible characters, such as the soft hyphen, give none. Any other
    character outside the class WORD gives itself, and one inside it gives only such characters.
    """
    code = ord(character)
    if not FIRST_SYLLABLE <= code <= LAST_SYLLABLE:
        return "".join(map(chr, FOLDINGS.get(code, [code])))
    rest, ending = divmod(code - FIRST_SYLLABLE, ENDINGS)
    start = chr(FIRST_CONSONANT + rest // VOWELS) + chr(FIRST_VOWEL + rest % VOWELS)
    return start + chr(NO_ENDING + ending) if ending else start
