"""Percentiles of length before any cut, from which a limit on length can be chosen."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenmill.inspection.charts import share_text
from tokenmill.inspection.making import record_of
from tokenmill.inspection.survey import Survey, Weights, quantile
from tokenmill.shards.dataset import Shards
from tokenmill.shards.ledger import Ledger
from tokenmill.shards.lengths import LIMIT_KEYS, LengthsByLimit, merged

NOT_RECORDED = (
    "Lengths before the cut are not available. Examples were cut, and the record in .tokenmill/ is "
    "missing, or an earlier release did some of the work. tokenmill preview estimates them."
)
_PERCENTILES = (50, 90, 95, 99)

Figures = dict[str, Any]  # of one limit, as `--json` gives them


def length_figures(
    weights: Weights, longest: int | None, limit: int | None = None, cut: float = 0
) -> Figures:
    found = {str(percent): quantile(weights, percent / 100) for percent in _PERCENTILES}
    return {
        "percentiles": {name: min(length, longest or length) for name, length in found.items()},
        "longest": longest,
        "limit": limit,
        "share_cut": cut / sum(weights.values()),
    }


def lengths_before_cut(splits: Sequence[Shards], found: Survey) -> dict[str, Figures] | None:
    """Give the figures by the key of each limit, or None if the lengths are lost."""
    metadata = [shards.index.tokenmill for shards in splits if shards.index.tokenmill]
    if not any(was_cut(each.ledger) for each in metadata):
        longest = {key: max(own) for key, own in found.limited.items() if found.is_exact}
        if metadata:
            longest.setdefault(LIMIT_KEYS[0], max(each.longest for each in metadata))
        return {
            key: length_figures(weights, longest.get(key)) | {"basis": "stored"}
            for key, weights in found.limited.items()
        }
    records = [record for shards in splits if (record := _recorded(shards))]
    if len(records) < len(splits):
        return None
    return {
        key: length_figures(own.counts, own.longest, own.limit, own.cut) | {"basis": "recorded"}
        for key, own in merged(records).items()
        if own.counts
    }


def was_cut(ledger: Ledger) -> bool:
    counted = ledger.dropped.keys() | ledger.changes.keys()
    return bool(counted & {"too_long", "truncated_examples", "split_documents"})


def _recorded(shards: Shards) -> LengthsByLimit | None:
    found = record_of(shards)
    return found[0].lengths.get(found[1]) if found else None


def lengths_rows(figures: Mapping[str, Figures]) -> Iterator[tuple[str, str]]:
    """Give a name and a line of text for each limit."""
    for key, own in figures.items():
        parts = [f"{percent}% up to {length:,}" for percent, length in own["percentiles"].items()]
        parts += [f"longest {own['longest']:,}"] if own["longest"] else []
        yield side_name(key, len(figures)), f"{', '.join(parts)}; {cut_text(own)}"


def side_name(key: str, sides: int) -> str:
    return "lengths" if sides == 1 else "encoder" if key == LIMIT_KEYS[0] else "decoder"


def cut_text(figures: Figures) -> str:
    share, limit = figures["share_cut"], figures["limit"]
    if not limit:
        return f"{share_text(share, 1)} are over their limits" if share else "none is cut"
    return f"{share_text(share, 1) + ' are' if share else 'none is'} over the limit of {limit:,}"
