"""Set up a process to run Beam: its environment, and an import that is quiet and quick."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

OBJECTS_BETWEEN_COLLECTIONS = 100_000  # imports and rows make many objects, and few cycles
WORKER_SETTINGS = {
    # Each worker has one core, and threads must not start before the workers are forked.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # One heap that keeps its pages, or each batch would spend a third of its time faulting them in.
    # Buffers of many megabytes stay out of it, since the holes that they leave cost 60 MB or more.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 22),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 28),
}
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
    finally:
        sys.meta_path.remove(hider)
        if lean:
            gc.freeze()
        if was_collecting:
            gc.enable()


class _Hider(NamedTuple):
    packages: tuple[str, ...]

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self.packages:
            raise ModuleNotFoundError(name=name)


def _is_not_from_beam(record: logging.LogRecord) -> bool:
    return "apache_beam" not in record.pathname
