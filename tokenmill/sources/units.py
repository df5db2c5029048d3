"""Plan: cut a source's files into units, and units into tasks of similar size."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil

import xxhash

from tokenmill.hashing import fingerprint
from tokenmill.sources.compression import COMPRESSED_NAME, is_compressed
from tokenmill.sources.files import InputFile
from tokenmill.sources.segment import ReadRules, Share

_USUAL_COMPRESSION = 4
_COST_OF_A_FILE = 16 << 10
# Every lane decompresses the whole file, which takes about a tenth of the time to tokenize it.
_MOST_SKIPPING_LANES = 16


@dataclass(frozen=True)
class Unit:
    """One large file, or a group of small ones. It depends on the files alone, not the workers."""

    source: int
    repeat: int
    files: tuple[InputFile, ...]
    rules: ReadRules
    fingerprint: str
    units_in_source: int

    @property
    def key(self) -> tuple[int, int, str]:
        return self.source, self.repeat, self.files[0].name

    @property
    def stored_bytes(self) -> int:
        return sum(file.info.size for file in self.files)


@dataclass(frozen=True)
class Task:
    unit: Unit
    share: Share


def plan_units(
    files: Sequence[InputFile], rules: ReadRules, source: int, settings: str = ""
) -> list[Unit]:
    groups = list(_groups(files, rules.batch_bytes))
    return [
        Unit(source, 0, group, rules, _fingerprint(group, source, settings), len(groups))
        for group in groups
    ]


def plan_tasks(
    units: Sequence[Unit], workers: int, done: Mapping[str, Sequence[int]] | None = None
) -> list[Task]:
    """The largest first, so that small ones fill the gaps at the end."""
    total = sum(map(_weight, units))
    tasks: list[tuple[float, Task]] = []
    for unit in units:
        lanes = _lanes(unit, workers, total)
        finished: list[set[int]] = [set() for _ in range(lanes)]
        for number in (done or {}).get(unit.fingerprint, ()):
            finished[number % lanes].add(number)
        weight = _weight(unit) / lanes
        for lane in range(lanes):
            tasks.append((weight, Task(unit, Share(lane, lanes, frozenset(finished[lane])))))
    return [task for _, task in sorted(tasks, key=lambda pair: -pair[0])]


def _groups(files: Sequence[InputFile], batch_bytes: int) -> Iterator[tuple[InputFile, ...]]:
    """A group ends by a hash of the name, so that a new file changes only its own group."""
    group: list[InputFile] = []
    for file in files:
        is_large = _is_large(file, batch_bytes)
        if is_large and group:
            yield tuple(group)
            group = []
        group.append(file)
        draw = xxhash.xxh3_64_intdigest(file.name.encode()) % (batch_bytes // 2 or 1)
        if is_large or draw < _file_weight(file):
            yield tuple(group)
            group = []
    if group:
        yield tuple(group)


def _lanes(unit: Unit, workers: int, total: int) -> int:
    file, batch_bytes = unit.files[0], unit.rules.batch_bytes
    if not _is_large(file, batch_bytes):
        return 1
    if file.info.size > batch_bytes and _can_seek(file):
        return ceil(file.info.size / batch_bytes)
    return min(ceil(2 * workers * _weight(unit) / total), workers, _MOST_SKIPPING_LANES)


def _can_seek(file: InputFile) -> bool:
    if COMPRESSED_NAME.search(file.name):
        return False
    with file.place.open(file.info) as stream:
        return not is_compressed(stream)


def _is_large(file: InputFile, batch_bytes: int) -> bool:
    return file.info.size >= batch_bytes // 32


def _weight(unit: Unit) -> int:
    return sum(map(_file_weight, unit.files))


def _file_weight(file: InputFile) -> int:
    ratio = _USUAL_COMPRESSION if COMPRESSED_NAME.search(file.name) else 1
    return file.info.size * ratio + _COST_OF_A_FILE


def _fingerprint(files: Sequence[InputFile], source: int, settings: str) -> str:
    return fingerprint(settings, source, [(f.name, f.info.size, f.info.version) for f in files])
