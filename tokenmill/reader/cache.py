"""A bounded disk cache of remote chunks, shared safely by any number of processes.

Each entry is a sparse copy of a chunk's file, under its content's name. Checksums tell which of its
ranges are there, so no bookkeeping can go stale, whatever is killed when.
"""

import logging
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

import numpy as np

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.shards.chunk import ByteArray, Check, ChunkFile, open_chunk_file
from tokenmill.shards.dataset import Shards
from tokenmill.shards.index import DamageError
from tokenmill.storage import Folder, open_folder

DEFAULT_CACHE_BYTES = 16 << 30
_ENTRY = re.compile(r"chunk-[0-9a-f]{32}\.(bin|side)\.cached")
_USAGE = ".tokenmill-usage"  # an upper bound, so that most writes need no scan
_DIGITS = 20
_KEPT_SHARE = 0.8  # evicting more than is needed makes scans rare


def cache_in(folder: str | os.PathLike[str] | None, limit: int) -> "Cache":
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if "://" in os.fspath(folder or ""):
        raise UsageError("cache_dir must be a folder on this machine, not a URL.")
    return Cache(open_folder(folder or os.path.join(home, "tokenmill")), limit)


@dataclass(frozen=True)
class Cache:
    folder: Folder
    limit: int

    def open(self, folder: Folder, name: str) -> ChunkFile:
        origin = open_chunk_file(folder, name)
        entry = f"{name}.cached"
        # litdata's own chunks have other names, and no checksums to vouch for a cached range.
        is_kept = self._serves(folder) and _ENTRY.fullmatch(entry)
        return _CachedFile(self, entry, origin) if is_kept else origin

    def check_room(self, shards: Shards) -> None:
        if self._serves(shards.folder) and shards.index.tokenmill:
            needed = max((chunk.chunk_bytes for chunk in shards.index.chunks), default=0)
            if self.limit < needed:
                raise UsageError(
                    f"cache_bytes={self.limit} cannot hold the largest chunk of {shards.folder}. "
                    f"Set it to {needed} or more, or to 0 for no cache."
                )

    def _serves(self, folder: Folder) -> bool:
        return self.limit > 0 and not folder.place.is_local

    def get(self, entry: str, start: int, stop: int) -> bytes | None:
        with suppress(OSError), open(self.folder.file(entry), "rb", buffering=0) as file:
            data = os.pread(file.fileno(), stop - start, start)
            with suppress(OSError):
                os.utime(file.fileno())
            return data if len(data) == stop - start else None
        return None

    def put(self, entry: str, start: int, data: ByteArray) -> None:
        cost = len(data) + 2 * mmap.PAGESIZE
        if cost > self.limit:
            return  # evicting everything would still not make room
        try:
            os.makedirs(self.folder.path, exist_ok=True)
            # Opened first: every call made under the lock keeps all other writers waiting.
            with (
                self._opened(_USAGE) as usage,
                self._opened(entry) as file,
                self.folder.lock(f"{_USAGE}.lock", wait=True),
            ):
                counted = os.pread(usage, _DIGITS, 0)
                used = int(counted) if counted.isdigit() else self.limit
                if used + cost > self.limit:
                    used = self._evict(down_to=int(self.limit * _KEPT_SHARE) - cost)
                if used + cost <= self.limit:
                    os.pwrite(usage, b"%0*d" % (_DIGITS, used + cost), 0)
                    os.pwrite(file, data.data, start)
        except (OSError, TokenmillError):
            _warn_once(str(self.folder))

    @contextmanager
    def _opened(self, name: str) -> Iterator[int]:
        descriptor = os.open(self.folder.file(name), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _evict(self, down_to: int) -> int:
        """Delete the least recently used entries. Returns the bytes still in use."""
        with os.scandir(self.folder.path) as found:
            entries = [
                (entry.stat(), entry.name) for entry in found if _ENTRY.fullmatch(entry.name)
            ]
        used = sum(status.st_blocks * 512 for status, _ in entries)
        for status, name in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
            if used <= down_to:
                break
            self.folder.delete([name])
            used -= status.st_blocks * 512
        return used


@dataclass(frozen=True)
class _CachedFile:
    cache: Cache
    entry: str
    origin: ChunkFile

    def read(self, start: int, stop: int, check: Check | None) -> ByteArray:
        if check and (cached := self.cache.get(self.entry, start, stop)) is not None:
            with suppress(DamageError):
                check(data := np.frombuffer(cached, np.uint8))
                return data
        data = self.origin.read(start, stop, check)
        self.cache.put(self.entry, start, data)
        return data


@cache
def _warn_once(folder: str) -> None:
    logging.getLogger("tokenmill").warning(
        "Cannot write to the cache in %s; reading goes on without it.", folder
    )
