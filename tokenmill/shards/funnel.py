"""Join the steps that each source went through into one funnel, as plain data."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import msgspec

from tokenmill.shards.inputs import StepRecord

# The settings of these differ from source to source, though they are one step of the job.
_OF_EACH_SOURCE = {"read", "where", "format", "max_tokens"}
_MATCHES = "matches_in_"


class Path(NamedTuple):
    """Some rows of one source, and the steps that they went through."""

    source: int  # from 1
    rows_read: int
    steps: Sequence[StepRecord]
    scale: float = 1  # how many rows each of these stands for


class _Visit(NamedTuple):
    path: Path
    step: StepRecord
    rows_in: int


def funnel(paths: Iterable[Path]) -> list[dict[str, Any]]:
    """List the steps in order. A step that only some sources take counts only their rows."""
    keys, visits = list[object](), list[list[_Visit]]()
    for path in paths:
        own = list(map(_key, path.steps))
        rows = path.rows_read
        for place, step in zip(_aligned(keys, visits, own), path.steps, strict=True):
            visits[place].append(_Visit(path, step, rows))
            rows += step.added - sum(step.dropped.values())
    return list(map(_joined, visits))


def _key(step: StepRecord) -> object:
    settings = None if step.name in _OF_EACH_SOURCE else step.settings
    return step.name, msgspec.json.encode(settings)


def _aligned(keys: list[object], visits: list[list[_Visit]], own: list[object]) -> list[int]:
    """Insert the steps that the funnel lacks, and give the place of each of `own` in it."""
    places, inserted = list[int](), 0
    for change, first, stop, low, high in SequenceMatcher(None, keys[:], own, False).get_opcodes():
        start = (first if change == "equal" else stop) + inserted
        places += range(start, start + high - low)
        if change != "equal":
            keys[start:start] = own[low:high]
            visits[start:start] = [[] for _ in range(low, high)]
            inserted += high - low
    return places


def _joined(visits: Sequence[_Visit]) -> dict[str, Any]:
    first, dropped = visits[0].step, Counter[str]()
    for path, step, _ in visits:
        dropped.update({reason: count * path.scale for reason, count in step.dropped.items()})
    is_shared = all(visit.step.settings == first.settings for visit in visits)
    return {
        "name": first.name,
        "settings": first.settings if is_shared else None,
        "sources": sorted({visit.path.source for visit in visits}),
        "rows_in": round(sum(visit.rows_in * visit.path.scale for visit in visits)),
        "added": round(sum(visit.step.added * visit.path.scale for visit in visits)),
        "dropped": {reason: max(round(count), 1) for reason, count in dropped.most_common()},
    }


def matches_key(test_set: str) -> str:
    """Name the count of a test set's matches among the ledger's changes."""
    return _MATCHES + test_set


def matches_of(steps: Iterable[Mapping[str, Any]], changes: Mapping[str, int]) -> dict[str, int]:
    """Count the documents that matched each test set. A ledger leaves out a count of none."""
    settings = (step["settings"] or {} for step in steps if step["name"] == "decontaminate")
    lists = (each.get("against") for each in settings)
    found = {str(name): 0 for names in lists if isinstance(names, list) for name in names}
    counts = ((name.removeprefix(_MATCHES), n) for name, n in changes.items() if _is_match(name))
    return found | dict(counts)


def own_changes(changes: Mapping[str, int]) -> dict[str, int]:
    """Leave out the matches, which a ledger keeps among its changes."""
    return {name: count for name, count in changes.items() if not _is_match(name)}


def _is_match(name: str) -> bool:
    return name.startswith(_MATCHES)
