"""Tell the control tokens that a template writes from message text that spells them."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import groupby
from typing import Any

from tokenmill.tokenizing.chat.marks import STEM
from tokenmill.tokenizing.chat.messages import Message

SEAL = f"{STEM}6"
_ESCAPE = re.compile(rf"{STEM}2(\d{{7}})")


class Controls:
    def __init__(self, names: Collection[str]) -> None:
        self.names = frozenset(names)
        self.pattern = re.compile(f"({any_of(names)})")
        self._initials = sorted({name[0] for name in names})
        self._spelled = re.compile(f"(?={any_of([*names, STEM])}).", re.DOTALL)
        self._beginnings = {name[:size] for name in names for size in range(1, len(name))}
        self._escaped_key = lru_cache(maxsize=1024)(self.escaped)  # Few keys recur in every row.

    def escaped_plain(self, message: Message) -> Message:
        """As `escaped`, but quicker, for a message that has only a role and a text."""
        return self.escaped(message) if self._may_spell(message["content"]) else message

    def escaped(self, value: Any) -> Any:
        """The value with every spelled token broken, so that only the template's are left."""
        if isinstance(value, str):
            return self._escaped_text(value) if self._may_spell(value) else value
        if isinstance(value, dict):
            return {self._escaped_key(key): self.escaped(item) for key, item in value.items()}
        return [self.escaped(item) for item in value] if isinstance(value, list) else value

    def sealed(self, text: str) -> str:
        """A template's own text with a seal within each token, which data cannot imitate."""
        return self.pattern.sub(lambda token: token[0][0] + SEAL + token[0][1:], text)

    def is_unfinished(self, text: str) -> bool:
        return self._unfinished(text) is not None

    def _escaped_text(self, text: str) -> str:
        text = self._spelled.sub(lambda first: _escape(first[0]), text)
        at = self._unfinished(text)
        return text if at is None else text[:at] + _escape(text[at]) + text[at + 1 :]

    def _may_spell(self, text: str) -> bool:
        for initial in self._initials:
            if initial in text:  # far quicker than the pattern
                if self.pattern.search(text) or self._unfinished(text) is not None:
                    return True
                break
        return STEM in text

    def _unfinished(self, text: str) -> int | None:
        """Where the text ends in the start of a token, which whatever comes next could finish."""
        body = text.rstrip()
        for initial in self._initials:
            at = body.rfind(initial)
            if at >= 0 and body[at:] in self._beginnings:
                return at
        return None


def _escape(character: str) -> str:
    return f"{STEM}2{ord(character):07}"


def unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(int(escape[1])), text) if STEM in text else text


def any_of(names: Iterable[str]) -> str:
    """A pattern for the longest of the names. It is a tree, since there can be thousands."""
    ordered: list[str] = sorted(set(names))
    if len(ordered) < 2:
        return re.escape(ordered[0]) if ordered else "(?!)"
    branches: list[str] = [
        re.escape(first) + any_of(name[1:] for name in group)
        for first, group in groupby(filter(None, ordered), key=lambda name: name[0])
    ]
    if len(branches) == 1 and ordered[0]:
        return branches[0]
    return f"(?:{'|'.join(branches)}){'' if ordered[0] else '?'}"
