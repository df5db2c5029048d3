"""Tell the control tokens that a template writes from message text that spells them."""

import re
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

from tokenmill.encoding.chat.marks import STEM

_ESCAPE = re.compile(rf"{STEM}2(\d{{7}})")


class Controls:
    def __init__(self, names: Collection[str]) -> None:
        self.pattern = re.compile(f"({any_of(names)})")
        self._initials = sorted({name[0] for name in names})
        self._spelled = re.compile(f"(?={any_of([*names, STEM])}).", re.DOTALL)

    def escaped(self, value: Any) -> Any:
        """The value with every spelled token broken, so that only the template's are left."""
        if isinstance(value, str):
            if not self._may_spell(value):
                return value
            return self._spelled.sub(lambda first: f"{STEM}2{ord(first[0]):07}", value)
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return [self.escaped(item) for item in value] if isinstance(value, list) else value

    def _may_spell(self, text: str) -> bool:
        for initial in self._initials:
            if initial in text:  # far quicker than the pattern
                return bool(self.pattern.search(text)) or STEM in text
        return STEM in text


def unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(int(escape[1])), text) if STEM in text else text


def any_of(names: Iterable[str]) -> str:
    """A pattern for the longest of the names. It is a tree, since there can be thousands."""
    ordered = sorted(set(names))
    if len(ordered) < 2:
        return re.escape(ordered[0]) if ordered else "(?!)"
    branches = [
        re.escape(first) + any_of(name[1:] for name in group)
        for first, group in groupby(filter(None, ordered), key=lambda name: name[0])
    ]
    if len(branches) == 1 and ordered[0]:
        return branches[0]
    return f"(?:{'|'.join(branches)}){'' if ordered[0] else '?'}"
