"""A function that reaches many things whose insides differ between Pythons."""

import abc
import collections
import dataclasses
import enum
import functools
import json
import re
import typing
from collections import namedtuple
from pathlib import Path

WORDS = {"a", "b"}
SPACE = re.compile(r"\s+")
LIST = Path("lists/stop.txt")
COUNTS = collections.Counter(a=1)
ORDER = collections.defaultdict(list)
Pair = namedtuple("Pair", "a b")


class Mood(enum.Enum):
    CALM = 1


class Span(typing.NamedTuple):
    start: int = 0


class Base(abc.ABC):
    @abc.abstractmethod
    def size(self): ...

    @staticmethod
    def s():
        return 1

    @classmethod
    def c(cls):
        return 2

    @property
    def p(self):
        return 3


@dataclasses.dataclass(frozen=True)
class Rule(Base):
    words: list[str] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def size(self):
        return len(self.words)


RULE = Rule(["x"])
DUMP = functools.partial(json.dumps, indent=1)


@functools.cache
def width(text):
    return max((len(word) for word in text.split() if word not in WORDS), default=0)


def f(row, *, key=lambda text: SPACE.sub(" ", text)):
    try:
        parts = [key(each) for each in row["text"]]
    except KeyError:
        return None
    known = f"{Mood.CALM.name=} {Span()} {RULE.size} {LIST} {Pair(1, 2)}"
    return f"{parts!r:>{width('a')}} {known}" + DUMP([COUNTS, ORDER])
