"""The text of the rows that a preview's sample dropped, as each step saw it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenmill.batch import KEPT, QUOTE, REASON, ROW, Batch
from tokenmill.inspection.display import MOST_TOKENS, Decode, marked_line, printable_line
from tokenmill.inspection.source_text import text_of

_NOT_SHOWN = {"empty", "bad_row", "not_sampled"}  # Their text would tell nothing more.
_OF_TOKENS = {"too_long", "nothing_to_train"}


def dropped_lines(batches: Sequence[Batch], most: int, decode: Decode) -> Iterator[str]:
    """Show the first `most` rows of each reason."""
    shown = Counter[str]()
    for batch in batches:
        for rows in batch.dropped or ():
            reason = rows[REASON][0].as_py()
            for at in range(0 if reason in _NOT_SHOWN else min(most - shown[reason], len(rows))):
                alone = replace(batch, rows=rows[at : at + 1])
                (row,) = alone.values(ROW)
                shown[reason] += 1
                if text := _quote(batch, row) or _text(alone, reason in _OF_TOKENS, decode):
                    place = printable_line(f"dropped as {reason}, {batch.origin.locate(row)}")
                    yield f"{place}: {marked_line([(text, False)], colour=False)}"


def _quote(batch: Batch, row: int) -> str | None:
    """Of a long page that quotes a test set, only the quote tells why it was dropped."""
    every = (drops.rows for step in batch.trail.steps for drops in step.drops)
    quoting = (rows for rows in every if QUOTE in rows.schema.names)
    found = (each[QUOTE] for rows in quoting for each in rows.to_pylist() if each[ROW] == row)
    return next((f'it quotes "{quote}"' for quote in found), None)


def _text(alone: Batch, is_tokenized: bool, decode: Decode) -> str:
    names = [name for name in alone.rows.schema.names if not name.startswith(("__", KEPT))]
    cells = {name: alone.values(name)[0] for name in names}
    if is_tokenized and "input_ids" in cells:
        return decode(cells["input_ids"][:MOST_TOKENS])
    return text_of(cells, "messages" if "messages" in names else "text")
