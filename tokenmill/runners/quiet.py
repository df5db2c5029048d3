"""Keep Beam's start-up chatter off the terminal."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_beam() -> Iterator[None]:
    root = logging.getLogger()
    # With a handler in place, Beam's calls to `logging.basicConfig` change nothing.
    handler = logging.NullHandler()
    root.addHandler(handler)
    root.addFilter(_is_not_from_beam)
    try:
        yield
    finally:
        root.removeFilter(_is_not_from_beam)
        root.removeHandler(handler)


def _is_not_from_beam(record: logging.LogRecord) -> bool:
    return "apache_beam" not in record.pathname
