"""The part of the page that shows dropped rows, which are read from the source on request."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import attrgetter
from statistics import median

from tokenmill.inspection.cards import card, note
from tokenmill.inspection.dropped import (
    Entry,
    Record,
    Row,
    details_under,
    measured_text,
    place_text,
    remarks,
)
from tokenmill.inspection.families import Family
from tokenmill.inspection.markup import Content, Html, tag
from tokenmill.inspection.reasons import is_worth_reading
from tokenmill.wording import counted, printable

_MOST_CANDIDATES = (
    1000  # of each reason. The first rows lie in few files, which bounds the reading.
)
_MOST_CHARACTERS = 10_000
_MOST_LANGUAGES = 8

_Rule = tuple[str, str]  # a step, and one of its reasons


def dropped_card(family: Family, count: int) -> Content:
    totals = Counter[_Rule]()
    for step in family.members[0].summary["steps"]:
        worth = {why: n for why, n in step["dropped"].items() if is_worth_reading(why)}
        totals.update({(step["name"], why): n for why, n in worth.items()})
    if not totals:
        return ""
    record = Record("", family.members[0].shards)
    candidates = _first_entries(record, totals)
    chosen = {rule: _evenly(own, count) for rule, own in candidates.items()}
    in_order = sorted((each for own in chosen.values() for each in own), key=attrgetter("number"))
    rows = dict(zip(map(id, in_order), record.with_texts(in_order), strict=True))
    if error := next((row["text_error"] for row in rows.values() if "text_error" in row), None):
        logging.getLogger("tokenmill").warning(
            "Some dropped rows lack their text: %s", printable(error)
        )
    sections = (
        tag(
            "details",
            _summary(rule[1], total, candidates[rule]),
            tag("div", (_row(rows[id(entry)]) for entry in chosen[rule]), class_="samples"),
        )
        for rule, total in totals.items()
    )
    about = note(
        "Open a reason to read its rows, from the nearest to the limit to the farthest. Lines "
        "that a duplicate and its match do not share are marked ",
        tag("mark", "like this"),
        ".",
    )
    return card("Dropped rows", about, sections, wide=True)


def _first_entries(record: Record, totals: Counter[_Rule]) -> dict[_Rule, list[Entry]]:
    """Give the first rows of each reason, sorted by how far they missed their limit."""
    found: dict[_Rule, list[Entry]] = {rule: [] for rule in totals}
    lacking = Counter({rule: min(total, _MOST_CANDIDATES) for rule, total in totals.items()})
    for rule, entries in record.groups():
        if taken := list(islice(entries, lacking[rule])):
            found[rule] += taken
            lacking[rule] -= len(taken)
        if not lacking.total():
            break
    return {rule: sorted(own, key=_distance) for rule, own in found.items()}


def _distance(entry: Entry) -> float:
    numbers = _numbers(entry)
    limit = numbers.get("least", numbers.get("most"))
    return float("inf") if limit is None else abs(numbers.get("value", limit) - limit)


def _numbers(entry: Entry) -> dict[str, float]:
    measured = details_under("measured.", entry.details)
    return {name: value for name, value in measured.items() if not isinstance(value, str)}


def _evenly(entries: Sequence[Entry], count: int) -> list[Entry]:
    count = min(count, len(entries))
    return [entries[n * (len(entries) - 1) // max(count - 1, 1)] for n in range(count)]


def _summary(reason: str, total: int, entries: Sequence[Entry]) -> Html:
    values = sorted(own["value"] for own in map(_numbers, entries) if "value" in own)
    languages = Counter(filter(None, (entry.details.get("measured.language") for entry in entries)))
    figures = [", ".join(f"{code} {n:,}" for code, n in languages.most_common(_MOST_LANGUAGES))]
    if values and values[0] < values[-1]:
        figures += [f"values {values[0]:g} to {values[-1]:g}, median {median(values):g}"]
    if any(figures) and total > len(entries):
        figures += [f"among the first {len(entries):,}"]
    about = " · ".join(filter(None, [counted(total, "row"), *figures]))
    return tag("summary", tag("strong", tag("bdi", reason)), tag("small", tag("bdi", about)))


def _row(row: Row) -> Content:
    title, match = measured_text(row.get("measured", {})), row.get("match", {})
    if "text" not in match:
        return _figure(title or (f"matches {place_text(match)}" if match else ""), row)
    pair = _figure("dropped", row, match["text"]), _figure("its match", match, row["text"])
    return tag("div", pair, class_="samples pair")


def _figure(title: str, row: Row, other: str | None = None) -> Html:
    """A URL is no link, since a dropped page may be harmful."""
    about = (tag("div", tag("bdi", each)) for each in (place_text(row), *remarks(row)))
    text = tag("pre", tag("span", _lines(row["text"], other))) if row["text"] else ""
    return tag("figure", tag("figcaption", tag("strong", tag("bdi", title)), about), text)


def _lines(text: str, other: str | None) -> Iterator[Content]:
    shown, shared = text[:_MOST_CHARACTERS].split("\n"), set((other or text).split("\n"))
    for number, (part, line) in enumerate(zip(shown, text.split("\n"), strict=False)):
        yield ["\n" if number else "", part if line in shared else tag("mark", part)]
    if (hidden := len(text) - _MOST_CHARACTERS) > 0:
        yield tag("span", f"{hidden:,} more characters", class_="gap")
