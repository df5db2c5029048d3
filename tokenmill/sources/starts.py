"""Tell what a file is by its first bytes."""

import re
from collections.abc import Mapping
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Starts(Generic[_T]):
    """Values by pattern. All are tried in one match, which counts with many small files."""

    def __init__(self, values: Mapping[bytes, _T]) -> None:
        self._values = {f"at{number}": value for number, value in enumerate(values.values())}
        named = (b"(?P<at%d>%s)" % pair for pair in enumerate(values))
        self._pattern = re.compile(b"|".join(named), re.DOTALL)

    def find(self, start: bytes) -> _T | None:
        """That of the first pattern to match."""
        match = self._pattern.match(start)
        return self._values[str(match.lastgroup)] if match else None
