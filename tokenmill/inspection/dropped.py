"""`tokenmill dropped`: list the rows that a dataset left out."""

import logging
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from heapq import merge
from itertools import accumulate
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.inspection.families import group_splits
from tokenmill.inspection.find import find_datasets
from tokenmill.inspection.reasons import OPEN_STEPS, possible_reasons
from tokenmill.redaction import without_quotes
from tokenmill.shards.dataset import Shards
from tokenmill.shards.dropped import Group, read_blocks
from tokenmill.shards.index import damaged
from tokenmill.shards.inputs import OTHER_SPLIT, Inputs, SourceRecord, read_inputs
from tokenmill.shards.summary import by_reason
from tokenmill.storage import Folder
from tokenmill.wording import counted, excerpt, listing, printable, suggestion

if TYPE_CHECKING:
    from tokenmill.inspection.source_text import SourceTexts

Row = dict[str, Any]

_notify = logging.getLogger("tokenmill").warning


def dropped_rows(
    folder: Folder, wanted: str | None = None, with_text: bool = False
) -> Iterator[Row]:
    """Yield the rows of each dataset in the order of its input, or those of one reason or step.

    If any text was asked for and could not be read, it raises after the last row.
    """
    families = group_splits(find_datasets(folder))
    # Each split has the record of the whole dataset, so one of them is enough.
    records = [_Record(family.path, family.members[0].shards) for family in families]
    if wanted is not None:
        _check_known(wanted, [source for record in records for source in record.inputs.sources])
    is_empty, unread = True, Counter[str]()
    for record in records:
        is_complete = record.notify_of_gaps(wanted)
        for row in record.rows(wanted, with_text):
            is_empty = False
            unread.update([row["text_error"]] if "text_error" in row else [])
            yield row
        is_empty &= is_complete
    if is_empty:
        _notify("No row was dropped%s.", "" if wanted is None else f" for {excerpt(wanted)}")
    if unread:
        raise TokenmillError(
            f"The text of {counted(unread.total(), 'row')} could not be read from the source. "
            f"{next(iter(unread))}"
        )


def _check_known(wanted: str, sources: Sequence[SourceRecord]) -> None:
    steps = {step.name for source in sources for step in source.steps}
    reasons = {reason for source in sources for reason in source.ledger.dropped} - {OTHER_SPLIT}
    if wanted in (known := steps | reasons | possible_reasons(steps)):
        return
    advice = (
        f"{suggestion(wanted, known)} The reasons are {_all(reasons)}, and the steps are "
        f"{_all(steps)}."
    )
    if steps.isdisjoint(OPEN_STEPS):
        raise UsageError(f"No step or reason here is called {excerpt(wanted)}.{advice}")
    _notify("Only a step of your own could give the reason %s.%s", excerpt(wanted), advice)


def _all(names: Collection[str]) -> str:
    """FineWeb's rules alone give more reasons than `listing` shows."""
    return ", ".join(map(excerpt, sorted(names))) or listing(names)


class _Record:
    def __init__(self, name: str, shards: Shards) -> None:
        self._name, self._folder, self._metadata = name, shards.folder, shards.index.tokenmill
        self._shards, self.inputs = shards, Inputs([], [], [], [])
        if self._metadata:
            self.inputs = read_inputs(shards.records, self._metadata)
        self._sources = {source.source: source for source in self.inputs.sources}
        self._bounds = [0, *accumulate(file.rows for file in self.inputs.files)]
        seen = Counter[tuple[int, str]]()
        self._repeats = []
        for file in self.inputs.files:
            seen[file.source, file.path] += 1
            self._repeats.append(seen[file.source, file.path])

    def notify_of_gaps(self, wanted: str | None) -> bool:
        """Say what was dropped without a record, and tell whether nothing was."""
        if not self._metadata:
            _notify("%s was not built by tokenmill, so it has no record of rows.", self._folder)
            return False
        counts = sum((Counter(source.unrecorded) for source in self.inputs.sources), Counter[str]())
        if counts and (wanted is None or counts.keys() & {wanted, *possible_reasons([wanted])}):
            _notify(
                "%s: an earlier tokenmill dropped %s without recording which (%s). To have them "
                "listed, run the dataset's command again.",
                self._folder,
                counted(counts.total(), "row"),
                by_reason(counts),
            )
            return False
        return True

    def rows(self, wanted: str | None, with_text: bool) -> Iterator[Row]:
        texts = None
        if with_text:  # Only this needs the packages that read sources.
            from tokenmill.inspection.source_text import SourceTexts

            texts = SourceTexts(self._shards)
        for block in read_blocks(self._shards.records, self.inputs):
            groups = (g for g in block.groups if wanted in (None, g.step, g.reason))
            for row, group, details in merge(*map(_entries, groups), key=itemgetter(0)):
                yield self._row(block.first_row + row, group, details, texts)

    def _row(self, number: int, group: Group, details: Row, texts: "SourceTexts | None") -> Row:
        at = bisect_right(self._bounds, number) - 1  # It passes over files without rows.
        file, row = self.inputs.files[at], number - self._bounds[at] + 1
        found: Row = {"dataset": self._name} if self._name else {}
        found |= self._place(file.source + 1, file.path, row, details.pop("raw_row", None))
        found |= {"repeat": self._repeats[at]} if self._repeats[at] > 1 else {}
        found |= {"step": group.step, "reason": group.reason}
        details.pop("match.quote", None)  # Earlier releases stored quotes, here and in causes.
        if (cause := details.pop("cause", None)) is not None:
            found["cause"] = without_quotes(str(cause))
        match, measured = _under("match.", details), _under("measured.", details)
        found |= {"measured": measured} if measured else {}
        if "source" in match and "dataset" not in match:
            place = (match.pop(name, None) for name in ("source", "file", "row", "raw_row"))
            match = self._place(*place) | match
        found |= {"match": match} if match else {}
        if texts:
            try:
                found["text"] = texts.text(file.source, self._repeats[at], file.path, row - 1)
            except TokenmillError as error:
                found |= {"text": None, "text_error": str(error)}
        return found

    def _place(self, number: Any, file: Any, row: Any, raw_row: Any) -> Row:
        """Name a row of this dataset's input. One that came from a dataset gets its raw place."""
        source = self._sources.get(number - 1) if isinstance(number, int) else None
        if source is None:
            raise damaged(str(self._folder), "a dropped row names a source that it does not have")
        if raw_row is not None and source.raw:
            if not (isinstance(raw_row, int) and 0 <= raw_row < source.raw.bounds[-1]):
                raise damaged(str(self._folder), "a dropped row names a raw row that it lacks")
            _, file, row = source.raw.locate(raw_row)
        return {
            "source": number,
            "source_name": source.name or None,
            "file": file,
            "row": row,
        }


def _under(prefix: str, details: Row) -> Row:
    known = ((name, value) for name, value in details.items() if value is not None)
    return {name.removeprefix(prefix): value for name, value in known if name.startswith(prefix)}


def _entries(group: Group) -> Iterator[tuple[int, Group, Row]]:
    for row, *values in zip(group.rows(), *group.details.values(), strict=False):
        yield row, group, dict(zip(group.details, values, strict=True))


def as_text(row: Row) -> str:
    """Give one line, whatever the names and quotes hold."""
    text = f"{_place_text(row)}: {row['reason']}"
    if "cause" in row:
        text += f": {row['cause']}"
    if match := row.get("match"):
        text += f": matches {_place_text(match)}"
    if row.get("text") is not None:
        text += f': "{row["text"]}"'
    if "text_error" in row:
        text += f" (no text: {row['text_error']})"
    return text if text.isprintable() else printable(text).replace("\n", "\\n")


def _place_text(place: Row) -> str:
    parts = [
        place.get("dataset"),
        place.get("source_name") or ("source" in place and f"source {place['source']}"),
        place.get("file"),
        place.get("row") and f"row {place['row']}",
        "repeat" in place and f"repeat {place['repeat']}",
    ]
    return ", ".join(str(part) for part in parts if part)
