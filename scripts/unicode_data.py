"""Write tokenmill/curation/kernels/unicode.npz.

Run it with NumPy and Python 3.12, whose `unicodedata` is version 15.0. Give it a folder with that
version's PropList.txt and Scripts.txt, such as /usr/share/unicode from Debian 12's unicode-data:

    python3.12 scripts/unicode_data.py /usr/share/unicode

Other tables would keep other documents, so every step that uses them would need a new version.
"""

import sys
import unicodedata
from collections.abc import Callable, Collection, Iterable
from itertools import groupby
from pathlib import Path

import numpy as np

VERSION = "15.0.0"
TARGET = Path(__file__).parents[1] / "tokenmill/curation/kernels/unicode.npz"
CODES = range(sys.maxunicode + 1)
UNSPACED_SCRIPTS = {
    *("Balinese", "Bopomofo", "Han", "Hiragana", "Javanese", "Katakana", "Khmer", "Lao"),
    *("Myanmar", "New_Tai_Lue", "Tai_Le", "Tai_Tham", "Tai_Viet", "Thai", "Yi"),
}
LONG_VOWEL_SIGNS = {0x30FC, 0xFF70}  # Both kana scripts use them, so Unicode gives them to neither.
KHMER_STOPS = {0x17D4, 0x17D5, 0x17D6, 0x17D9, 0x17DA}  # FineWeb counts these as terminals too.
# Marks elsewhere, as in Hindi and Thai, are vowels that tell words apart.
ACCENT_BLOCKS = [
    *((0x300, 0x6FF), (0x180B, 0x180F), (0x1AB0, 0x1AFF), (0x1DC0, 0x1DFF)),
    *((0x20D0, 0x20FF), (0xFE00, 0xFE2F), (0xE0100, 0xE01EF)),
]
ZERO_WIDTH_SPACE = "\u200b"
LONGEST_FOLDING = 3


def listed(path: Path, values: Collection[str]) -> set[int]:
    """The code points that a file of the Unicode database gives one of these values."""
    text = path.read_text("utf-8")
    if VERSION not in text.partition("\n")[0]:
        sys.exit(f"{path} is not of Unicode {VERSION}.")
    found: set[int] = set()
    for line in text.splitlines():
        codes, _, value = line.partition("#")[0].partition(";")
        if value.strip() in values:
            first, _, last = codes.strip().partition("..")
            found.update(range(int(first, 16), int(last or first, 16) + 1))
    return found


def where(test: Callable[[str], bool]) -> set[int]:
    return {code for code in CODES if test(chr(code))}


def of_category(*starts: str) -> set[int]:
    return where(lambda character: unicodedata.category(character).startswith(starts))


def classes(folder: Path) -> dict[str, set[int]]:
    unspaced = listed(folder / "Scripts.txt", UNSPACED_SCRIPTS) | LONG_VOWEL_SIGNS
    return {
        "SPACE": where(str.isspace),
        "LINE_BREAK": where(lambda character: character.splitlines() == [""]),
        "LETTER": of_category("L"),
        "UPPER": of_category("Lu", "Lt"),
        "LOWER": of_category("Ll"),
        "NUMBER": of_category("N"),
        "DIGIT": of_category("Nd"),
        "MARK": of_category("M"),
        "PUNCTUATION": of_category("P"),
        "CURRENCY": of_category("Sc"),
        "PICTURE": of_category("So"),
        "TERMINAL": listed(folder / "PropList.txt", {"Sentence_Terminal"}) | KHMER_STOPS,
        "UNSPACED": unspaced & of_category("L", "Nl"),
    }


def vanishes(character: str) -> bool:
    category = unicodedata.category(character)
    if category == "Cf":
        return character != ZERO_WIDTH_SPACE
    return category in ("Mn", "Me") and any(a <= ord(character) <= b for a, b in ACCENT_BLOCKS)


def is_word(text: str) -> bool:
    return all(unicodedata.category(character)[0] in "LNM" for character in text)


def folded(character: str) -> str:
    if vanishes(character):
        return ""
    if not is_word(character) or "\uac00" <= character <= "\ud7a3":  # Hangul follows a formula.
        return character
    text = character
    for _ in range(2):  # A decomposition can bring out new capitals.
        text = unicodedata.normalize("NFKD", text.upper().casefold())
    text = "".join(each for each in text if not vanishes(each))
    return text if is_word(text) and len(text) <= LONGEST_FOLDING else character


def ranges(codes: Iterable[int]) -> Iterable[list[int]]:
    """Give the first and the last of each run of consecutive code points."""
    for _, pairs in groupby(enumerate(sorted(codes)), lambda pair: pair[1] - pair[0]):
        run = [code for _, code in pairs]
        yield [run[0], run[-1]]


def foldings() -> Iterable[list[int]]:
    """Give each code point that folding changes, and then its folding, which zeros fill up."""
    for code in CODES:
        if (text := folded(chr(code))) != chr(code):
            yield [code, *map(ord, text.ljust(LONGEST_FOLDING, "\0"))]


def main(folder: Path) -> None:
    if unicodedata.unidata_version != VERSION:
        sys.exit(f"This Python has Unicode {unicodedata.unidata_version}, not {VERSION}.")
    tables = {name: ranges(codes) for name, codes in classes(folder).items()}
    tables["FOLDINGS"] = foldings()
    # Stored column by column, similar numbers lie together and compress better.
    arrays = {name: np.array(list(rows), "<u4", order="F") for name, rows in tables.items()}
    np.savez_compressed(TARGET, **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
