"""Plan the first pass of `dedup` and `exclude`: what else it reads, and what depends on it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tokenmill.batch import SPLIT, Batch
from tokenmill.encoding.examples import Rule, Shape
from tokenmill.encoding.splits import Splitter
from tokenmill.errors import UsageError
from tokenmill.hashing import fingerprint
from tokenmill.sources.units import Unit

_LOG = logging.getLogger("tokenmill")
_COMPARED_AS: dict[Shape, str] = {
    "text": "text",
    "completion": "text",
    "chat": "chats",
    "ids": "ids",
    "masked_ids": "ids",
    "pair": "pairs",
    "encoder": "encoder inputs",
}


@dataclass(frozen=True)
class Excluded:
    """The sources of other datasets, under negative numbers."""

    units: list[Unit] = field(default_factory=list)
    steps: dict[int, Callable[[Batch], Batch]] = field(default_factory=dict)
    twins: dict[int, int] = field(default_factory=dict)  # second readings, and their first ones

    def add(
        self,
        units: Sequence[Unit],
        rules: Mapping[int, Rule],
        splitter: Splitter | None,
        split: str,
    ) -> None:
        """A source with a function is read twice, to catch one that leaves its rows to chance."""
        for source, rule in rules.items():
            own, step = (
                [u for u in units if u.source == source],
                partial(_examples, rule, splitter, split),
            )
            number = self._add(own, step, split)
            if own[0].rules.function:
                self.twins[self._add(own, step, split)] = number

    def _add(self, units: Sequence[Unit], step: Callable[[Batch], Batch], split: str) -> int:
        self.steps[number := ~len(self.steps)] = step
        for unit in units:
            own = fingerprint(unit.fingerprint, number, split)
            self.units.append(replace(unit, source=number, fingerprint=own))
        return number


def check_comparable(own: Mapping[int, Rule], other: Mapping[int, Rule], place: str) -> None:
    """Or a test set that can match nothing would seem to have been excluded."""
    ours, theirs = ({_compared_as(rule) for rule in rules.values()} for rules in (own, other))
    if unmatched := theirs - ours:
        raise UsageError(
            f"{place} holds {min(unmatched)}, which can never equal this dataset's "
            f"{' or '.join(sorted(ours))}. Name a dataset that is formatted as this one is."
        )
    for unscreened in sorted(ours - theirs):
        _LOG.warning("%s holds no %s, so it excludes none of those.", place, unscreened)


def chained(units: Sequence[Unit], excluded: Sequence[Unit], dedup: bool) -> list[Unit]:
    """Only earlier units can make a duplicate, so a new last one spoils no earlier work."""
    earlier, found = fingerprint([unit.fingerprint for unit in excluded]), []
    for unit in sorted(units, key=lambda unit: unit.key):
        found.append(replace(unit, fingerprint=fingerprint(unit.fingerprint, earlier)))
        earlier = found[-1].fingerprint if dedup else earlier
    return found


def _compared_as(rule: Rule) -> str:
    columns = ", ".join(sorted(column.name for column in rule.keep))
    return _COMPARED_AS.get(rule.shape, f"columns ({columns})")


def _examples(rule: Rule, splitter: Splitter | None, split: str, batch: Batch) -> Batch:
    batch = rule.apply(batch)
    if splitter is None:
        return batch
    batch = splitter.apply(batch)
    return batch.filter(batch.rows[SPLIT].to_numpy() == splitter.names.index(split))
