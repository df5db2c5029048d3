"""Tell by their names that a folder's files are several splits, which must not be read as one."""

import posixpath
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tokenmill.sources.file_formats import FORMATS, format_of_name
from tokenmill.sources.globs import SERIAL

_SPLIT = re.compile(
    r"(train(?:ing|val)?|val(?:id(?:at(?:e|ion))?)?|test(?:ing)?|dev(?:test)?|eval(?:s|uation)?"
    r"|h[eo]ldout)(?:sets?|data|split)?"
)
_MAY_BE_HELD_OUT = re.compile(r"(?i)val|test|dev|h[eo]ld.?out")
_WORD = re.compile(r"[^\W\d_]+")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_TWO_WORDS = re.compile(r"(?<=h[eo]ld)[-_ ](?=out)")
# Manuals have folders of these names, so they mean a split only beside one for training.
_EVERYDAY = {"dev", "testing", "evaluation", "valid", "validate"}
_FILLERS = {
    *("set", "data", "dataset", "split", "part", "shard", "chunk", "of"),
    *("gz", "zst", "zstd", "bz", "xz", "bin", "idx", "npy"),
    *(ending[1:] for each in FORMATS.values() for ending in each.endings),
}
_MOST_SUBJECTS = 100  # With more than this, the files are named by their titles.


class _Name(NamedTuple):
    """What the name of a file or a folder says. `web_val_01.bin` is the split `val` of `web`."""

    split: str | None
    subject: frozenset[str]

    @property
    def is_training(self) -> bool:
        return bool(self.split and self.split.startswith("train"))


def held_out_among(names: Sequence[str], tested: Collection[str] = ()) -> list[str]:
    """Give the files that are held out from the others, if there are others.

    A folder such as `split=test` is left to the recipe if its column is among those `tested`.
    """
    if not any(map(_MAY_BE_HELD_OUT.search, names)):
        return []
    paths = [[p for p in name.split("/") if p.partition("=")[0] not in tested] for name in names]
    shared = len(posixpath.commonprefix([parts[:-1] for parts in paths]))
    said = {name: _said_by(parts[shared:]) for name, parts in zip(names, paths, strict=True)}
    held = {name: each for name, each in said.items() if each.split and not each.is_training}
    others = {each for name, each in said.items() if name not in held}
    subjects = {each.subject for each in others}
    trained = {each.subject for each in others if each.is_training}
    # Among titles, such as `strength-training.txt` and `blood-test.txt`, a word proves nothing.
    are_titles = len(subjects) > _MOST_SUBJECTS or format_of_name(names[0]) == "text"
    if trained and (not are_titles or frozenset() in trained):
        return list(held)
    subjects.add(frozenset())
    is_split = any(
        each.subject in trained or (each.subject in subjects and each.split not in _EVERYDAY)
        for each in held.values()
    ) or (trained and any(not each.subject for each in held.values()))
    return list(held) if others and is_split else []


def _said_by(parts: Sequence[str]) -> _Name:
    """The outermost part that names a split decides, and in it the last such word."""
    subject = frozenset[str]()
    for part in parts:
        spaced = _CAMEL_HUMP.sub(" ", SERIAL.sub(" ", part)).casefold()
        words = _WORD.findall(_TWO_WORDS.sub("", spaced))
        subject = frozenset(word for word in words if not _SPLIT.fullmatch(word)) - _FILLERS
        if splits := [found[1] for word in words if (found := _SPLIT.fullmatch(word))]:
            return _Name(splits[-1], subject)
    return _Name(None, subject)
