"""The funnel of steps and the matches of test sets, for a terminal."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenmill.inspection.charts import share_text
from tokenmill.wording import counted

Step = Mapping[str, Any]  # as `shards.funnel` gives it
Names = Mapping[int, str]  # of all the sources, by their numbers from 1

# These select no rows by design, so they are worth a line only if they change the number of rows.
_ROUTINE = {"read", "format", "split", "tokenize", "max_length", "pack", "write"}


def notable(steps: Sequence[Step]) -> list[Step]:
    """Choose the steps of the funnel. A job that only tokenizes has none: its ledger tells all."""
    if all(step["name"] in _ROUTINE for step in steps):
        return []
    return [s for s in steps if s["dropped"] or s["added"] or s["name"] not in _ROUTINE]


def lost(step: Step) -> int:
    return sum(step["dropped"].values())


def rule_name(step: Step, reason: str) -> str:
    return reason.removeprefix(f"{step['name']}.")


def source_names(sources: Iterable[tuple[int, str | None]]) -> Names:
    return {number: name or f"source {number}" for number, name in sources}


def names_in(summary: Mapping[str, Any]) -> Names:
    return source_names((each["source"], each["name"]) for each in summary["sources"])


def scope_text(step: Step, sources: Names) -> str:
    """Name the sources that take the step, unless all do."""
    if len(own := step["sources"]) == len(sources):
        return ""
    return counted(len(own), "source") if len(own) > 3 else ", ".join(sources[n] for n in own)


def step_text(step: Step, sources: Names, about: str = "") -> str:
    scope = scope_text(step, sources)
    rows = f"{about}{step['rows_in']:,} row{'s' * (step['rows_in'] != 1)}{scope and ' of '}{scope}"
    added = f", adds {about}{step['added']:,}" if step["added"] else ""
    if not step["dropped"]:
        return f"{step['name']} drops none of {rows}{added}"
    rules = (
        f"{share_text(n, step['rows_in'])} {rule_name(step, why)}"
        for why, n in step["dropped"].items()
    )
    shares = f"{share_text(lost(step), step['rows_in'])} of {rows}"
    detail = (
        ", ".join(rules) if len(step["dropped"]) > 1 else f"as {rule_name(step, *step['dropped'])}"
    )
    return f"{step['name']} drops {shares} ({detail}){added}"


def matches_texts(test_sets: Mapping[str, int]) -> Iterator[str]:
    for name, count in test_sets.items():
        yield f"{name}: {f'{count:,}' if count else 'no'} match{'es' * (count != 1)}"
