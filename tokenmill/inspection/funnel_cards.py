"""The parts of the page that show what each step dropped."""

from collections.abc import Iterator

from tokenmill.inspection.cards import card, changes_note, note
from tokenmill.inspection.charts import bar, colour, share, table
from tokenmill.inspection.families import Family
from tokenmill.inspection.funnel_text import (
    Names,
    Step,
    lost,
    names_in,
    notable,
    rule_name,
    scope_text,
)
from tokenmill.inspection.making import settings_text
from tokenmill.inspection.markup import Content, tag


def funnel_card(family: Family) -> Content:
    summary, ledger = family.members[0].summary, family.ledger
    if not (steps := notable(summary["steps"])):
        return ""
    full, left = ledger.rows_read + ledger.rows_added, ledger.rows_read
    rows: list[list[Content]] = [_total_row("Rows read", left, full, "plain")]
    for step in steps:
        left += step["added"] - lost(step)
        rows += _step_rows(step, left, full, names_in(summary))
    rest = sum(summary["unrecorded"].values())
    for name, count in {
        "Not recorded": rest,
        "Other splits": ledger.dropped.get("other_split"),
    }.items():
        if count:
            rows.append([name, "", f"{count:,}", "", ""])
    rows.append(_total_row("Documents", ledger.documents, full, colour(0)))
    head = ["Step", "", "Dropped", "Of its rows", "Left"]
    about = note("To read dropped rows, use tokenmill dropped --text, or inspect --html --dropped.")
    return card("Funnel", table(head, rows, "funnel"), changes_note(ledger), about, wide=True)


def _total_row(name: str, count: int, full: int, kind: str) -> list[Content]:
    return [tag("strong", name), bar([(count, kind)], full), "", "", tag("strong", f"{count:,}")]


def _step_rows(step: Step, left: int, full: int, sources: Names) -> Iterator[list[Content]]:
    added = f"adds {step['added']:,} rows" if step["added"] else ""
    only = f"as {rule_name(step, *step['dropped'])}" if len(step["dropped"]) == 1 else ""
    notes = [only, scope_text(step, sources), added]
    yield [
        [tag("strong", tag("bdi", step["name"])), tag("small", " · ".join(filter(None, notes)))],
        bar([(left, "plain"), (lost(step), "dropped")], full),
        f"{lost(step):,}",
        share(lost(step), step["rows_in"]),
        f"{left:,}",
    ]
    for reason, count in () if only else step["dropped"].items():
        name = tag("bdi", rule_name(step, reason), class_="rule")
        amounts = tag("small", f"{count:,}"), share(count, step["rows_in"])
        yield [name, bar([(count, "dropped")], full), *amounts, ""]


def matches_card(family: Family) -> Content:
    matches = family.members[0].summary["test_sets"]
    rows = [
        [
            tag("bdi", name),
            bar([(count, "dropped")], max(matches.values())),
            f"{count:,}" if count else "none",
        ]
        for name, count in matches.items()
    ]
    if not rows:
        return ""
    about = "These documents shared a run of words with the test set. One may match several sets."
    return card("Matches for each test set", table([], rows, "bars"), note(about))


def making_card(family: Family) -> Content:
    summary = family.members[0].summary
    rows = [
        [tag("bdi", step["name"]), tag("bdi", _about(step, names_in(summary)))]
        for step in summary["steps"]
    ]
    return card("How it was made", table([], rows, "making"), wide=True) if rows else ""


def _about(step: Step, sources: Names) -> str:
    settings = "by each source's own settings" if step["settings"] is None else ""
    parts = [scope_text(step, sources), settings or settings_text(step["settings"])]
    return " · ".join(filter(None, parts))
