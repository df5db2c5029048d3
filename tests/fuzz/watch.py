"""What every fuzzer expects: our own error or a result, and no file touched elsewhere."""

import os
import sys
from contextlib import contextmanager
from functools import cache

from tokenmill import TokenmillError

REFUSED = object()
_EVENTS = {"open", "os.scandir", "os.mkdir", "os.remove"}
_touched = None


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except TokenmillError:
        return REFUSED


@contextmanager
def confined(*folders):
    """Fail if the package touches a path outside these. Imports may read what they like."""
    global _touched
    _listen()
    _touched = touched = set()
    try:
        yield
    finally:
        _touched = None
    inside = tuple(f"{folder}/" for folder in folders)
    strays = [path for path in touched if not f"{os.path.abspath(path)}/".startswith(inside)]
    assert not strays, f"paths outside the dataset: {strays}"


@cache
def _listen():
    def record(event, arguments):
        if _touched is not None and event in _EVENTS:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller.startswith("tokenmill.") and not isinstance(arguments[0], int):
                _touched.add(os.fspath(arguments[0]))

    sys.addaudithook(record)
