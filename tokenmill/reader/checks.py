"""Checks of the numbers that users pass."""

import operator
from typing import Any

from tokenmill.errors import UsageError


def whole(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return operator.index(value)
