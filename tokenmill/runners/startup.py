"""Make importing Beam quiet, and as quick as it can be."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple

OBJECTS_BETWEEN_COLLECTIONS = 100_000  # imports and rows make many objects, and few cycles
# Beam imports these if they are installed. A recipe uses none of them through Beam.
_UNUSED_BY_RECIPES = (
    "apache_beam.io.gcp.bigquery",
    "boto3",
    "bson",
    "dill",
    "google.auth",
    "google.cloud",
    "pandas",
    "pymongo",
)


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


def import_beam(lean: bool) -> None:
    """`lean` halves the time and saves 60 MB, but is only for a process that runs recipes alone."""
    hider = _Hider(_UNUSED_BY_RECIPES if lean else ())
    sys.meta_path.insert(0, hider)
    was_collecting = gc.isenabled()
    gc.disable()  # imports make many objects and no garbage
    try:
        with quiet_beam():
            import apache_beam  # noqa: F401
            import pyarrow

            pyarrow.array([0])  # its first array looks for pandas, once
            if lean:
                _remember_signatures()
    finally:
        sys.meta_path.remove(hider)
        if lean:
            gc.freeze()
        if was_collecting:
            gc.enable()


def _remember_signatures() -> None:
    """Beam inspects every method of every DoFn many times over: half the time to build a graph."""
    from apache_beam.transforms import core

    inspect, known = core.get_function_args_defaults, dict[Any, Any]()

    def remembered(function: Any) -> Any:
        if not isinstance(function, MethodType):
            return inspect(function)
        if function.__func__ not in known:
            known[function.__func__] = inspect(function)
        return tuple(map(list, known[function.__func__]))

    core.get_function_args_defaults = remembered


class _Hider(NamedTuple):
    packages: tuple[str, ...]

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self.packages:
            raise ModuleNotFoundError(name=name)


def _is_not_from_beam(record: logging.LogRecord) -> bool:
    return "apache_beam" not in record.pathname
