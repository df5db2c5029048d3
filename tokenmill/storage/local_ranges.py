"""Copy ranges of a local file into memory.

A memory map would save the copy. But its bytes change with the file, even after they were checked,
and touching it after the file was truncated kills the process.
"""

import os
import resource
import weakref

import numpy as np
from numpy.typing import NDArray

# A shuffled reader has more chunks in use than a process may have files open.
_SHARE_OF_OPEN_FILES = 8
_kept_open: set[int] = set()


class LocalRanges:
    """The file stays open while descriptors are plentiful, and can then be read even if deleted."""

    def __init__(self, path: str) -> None:
        self._path, self._size = path, os.stat(path).st_size
        self._descriptor: int | None = None
        allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(_kept_open) < allowed // _SHARE_OF_OPEN_FILES:
            self._descriptor = os.open(path, os.O_RDONLY)
            _kept_open.add(self._descriptor)
            # Not at exit, when a reading thread may still be running.
            weakref.finalize(self, _close, self._descriptor).atexit = False

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        """Raise EOFError, with the file's size, if the file ends before `stop`."""
        if stop > self._size:  # or a wrong index could make us allocate any amount
            raise EOFError(self._size)
        if self._descriptor is not None:
            return _read(self._descriptor, start, stop)
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            return _read(descriptor, start, stop)
        finally:
            os.close(descriptor)


def _read(descriptor: int, start: int, stop: int) -> NDArray[np.uint8]:
    data = os.pread(descriptor, stop - start, start)
    while len(data) < stop - start:  # One call may give less, and gives at most 2 GiB.
        if not (more := os.pread(descriptor, stop - start - len(data), start + len(data))):
            raise EOFError(os.fstat(descriptor).st_size)
        data += more
    return np.frombuffer(data, np.uint8)


def _close(descriptor: int) -> None:
    _kept_open.discard(descriptor)
    os.close(descriptor)
