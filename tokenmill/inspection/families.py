"""Put a dataset's splits together again, so that each row that was read counts once."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from tokenmill.inspection.making import making_of, source_labels
from tokenmill.shards.dataset import Shards
from tokenmill.shards.ledger import Ledger, total
from tokenmill.shards.summary import summarize

Summary = dict[str, Any]

_OTHER_SPLIT, _PADDING = "other_split", "padding_tokens"
_THREADS = 8


@dataclass(frozen=True)
class Member:
    path: str  # within the folder that was named
    shards: Shards
    summary: Summary

    @property
    def name(self) -> str:
        return self.shards.folder.path.rpartition("/")[2]

    @cached_property
    def ledger(self) -> Ledger:
        return msgspec.convert(self.summary, Ledger)


@dataclass(frozen=True)
class Family:
    """The splits of one dataset, or a dataset by itself."""

    members: list[Member]

    @property
    def path(self) -> str:
        first = self.members[0].path
        return first.rpartition("/")[0] if len(self.members) > 1 else first

    @property
    def ledger(self) -> Ledger:
        """Each split's own ledger covers every row, and counts the other splits as dropped."""
        first, *others = (member.ledger for member in self.members)
        rest = total(others)
        dropped = first.dropped | {
            _OTHER_SPLIT: first.dropped.get(_OTHER_SPLIT, 0) - rest.documents
        }
        return msgspec.structs.replace(first, dropped=dropped) + Ledger(
            documents=rest.documents,
            tokens=rest.tokens,
            changes={_PADDING: rest.changes.get(_PADDING, 0)},
        )

    def takes(self, member: Member) -> bool:
        return (
            _OTHER_SPLIT in member.ledger.dropped
            and _reading(member) == _reading(self.members[0])
            and self.ledger.dropped.get(_OTHER_SPLIT, 0) >= member.ledger.documents
        )


def group_splits(datasets: Mapping[str, Shards]) -> list[Family]:
    with ThreadPoolExecutor(_THREADS) as threads:
        summaries = list(threads.map(_summary, datasets.values()))
    by_parent: dict[str, list[Family]] = {}
    for member in map(Member, datasets, datasets.values(), summaries):
        near = by_parent.setdefault(member.path.rpartition("/")[0], [])
        if family := next((each for each in near if each.takes(member)), None):
            family.members.append(member)
        else:
            near.append(Family([member]))
    families = [family for near in by_parent.values() for family in near]
    for family in families:
        family.members.sort(key=lambda member: (-member.shards.tokens, -member.shards.documents))
    return sorted(families, key=lambda family: family.path)


def _summary(shards: Shards) -> Summary:
    summary = summarize(shards)
    making = making_of(shards, summary)
    labels = source_labels(summary["sources"], making)
    sources = [each | {"label": own} for each, own in zip(summary["sources"], labels, strict=True)]
    return summary | {"sources": sources, "made": making}


def summarize_all(families: list[Family]) -> Summary:
    """Give what `tokenmill inspect --json` prints."""
    datasets = {member.path: member.summary for family in families for member in family.members}
    if "" in datasets:
        return datasets[""]
    ledger = total(family.ledger for family in families)
    return {**msgspec.to_builtins(ledger), "datasets": dict(sorted(datasets.items()))}


def _reading(member: Member) -> object:
    """Give what the splits of one dataset have in common."""
    ledger, keys = member.ledger, ("source", "hub", "files", "first_file", "rows_read")
    return (
        [[source[key] for key in keys] for source in member.summary["sources"]],
        {reason: count for reason, count in ledger.dropped.items() if reason != _OTHER_SPLIT},
        ledger.rows_added,
        member.shards.index.content,
    )
