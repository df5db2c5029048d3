"""The part of a dataset's summary that takes reading its chunks: trained tokens, and lengths."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from tokenmill.errors import TokenmillError
from tokenmill.inspection.documents import Documents
from tokenmill.inspection.families import Family, Member, Summary
from tokenmill.inspection.lengths import lengths_before_cut
from tokenmill.inspection.survey import Survey, chunks_for_each, survey
from tokenmill.shards.kinds import STORED_KINDS


def with_measures(families: Sequence[Family]) -> list[Family]:
    chunks = chunks_for_each(sum(len(family.members) for family in families))
    return [Family([_measured(each, chunks) for each in family.members]) for family in families]


def _measured(member: Member, chunks: int) -> Member:
    if member.shards.is_text:
        return member
    try:
        found = survey([Documents(member.shards)], chunks, samples=0)
    except TokenmillError as error:  # What the index says is still worth showing.
        logging.getLogger("tokenmill").warning("Trained tokens and lengths are left out: %s", error)
        return member
    summary = member.summary
    trained, by_source = trained_tokens([summary], found)
    measures = {
        "trained_tokens": trained,
        "sources": [s | {"trained_tokens": by_source.get(s["source"])} for s in summary["sources"]],
        "lengths": lengths_before_cut([member.shards], found),
        "estimated": None
        if found.is_exact
        else {"chunks_read": found.chunks_read, "chunks": found.chunks},
    }
    return replace(member, summary=summary | measures)


def trained_tokens(splits: Sequence[Summary], found: Survey) -> tuple[int | None, dict[int, int]]:
    """Count them in all, and by source from 1. A source that the sample missed is left out."""
    kind, tokens = STORED_KINDS[splits[0]["kind"]], dict[int, int]()
    for source in (each for split in splits for each in split["sources"]):
        tokens[source["source"]] = tokens.get(source["source"], 0) + source["tokens"]
    if kind.is_stream:
        return sum(split["tokens"] for split in splits), tokens
    if not kind.has_mask or not found.tokens:
        return None, {}
    # A source's tokens are known exactly, so only its trained share comes from the sample.
    shares = {n + 1: found.trained[n] / seen for n, seen in found.tokens.items() if seen}
    by_source = {
        n: round(shares.get(n, 0) * own) for n, own in tokens.items() if n in shares or not own
    }
    missed = sum(own for n, own in tokens.items() if n not in by_source)
    usual_share = sum(found.trained.values()) / (sum(found.tokens.values()) or 1)
    return sum(by_source.values()) + round(missed * usual_share), by_source
