"""What `tokenmill trace` prints. Data's text is always indented, so it cannot pose as a heading."""

import json
from collections.abc import Iterable, Iterator

from tokenmill.inspection.display import cells_text, legend, marked, marked_line, printable_line
from tokenmill.inspection.spans import Passage, runs_of
from tokenmill.shards.provenance import origin_text
from tokenmill.wording import counted


def as_json(spans: Iterable[Passage]) -> Iterator[str]:
    """Yield one array with a span on each line, so that a long trace is never held whole."""
    held = None
    for span in spans:
        yield "[" if held is None else f"  {held},"
        held = json.dumps(span)
    yield "[]" if held is None else f"  {held}\n]"


def document_lines(span: Passage, colour: bool) -> Iterator[str]:
    yield printable_line(f"{span['dataset']}, {_about(span)}")
    if span["text"]:
        yield from (f"    {line}" for line in marked(runs_of(span), colour).split("\n"))
    yield from (f"    {cell}" for cell in cells_text(span["columns"] | span["metadata"]))
    if span["trained"] is not None:
        yield legend(colour)


def sample_lines(spans: Iterable[Passage], colour: bool) -> Iterator[str]:
    position, has_masks = None, False
    for span in spans:
        if span["position"] != position:
            position = span["position"]
            yield printable_line(_heading(span))
        yield printable_line(f"  {_about(span)}")
        parts = [marked_line((run for run in runs_of(span) if any(run)), colour)]
        yield "    " + " ".join(filter(None, [*parts, *cells_text(span["columns"])]))
        has_masks |= span["trained"] is not None
    if has_masks:
        yield legend(colour)


def _heading(span: Passage) -> str:
    known = {"step": span["step"], "rank": span["rank"], "batch row": span["batch_row"]}
    place = "".join(f"{name} {value}, " for name, value in known.items() if value is not None)
    return f"{place}position {span['position']}: {span['dataset']}, epoch {span['dataset_epoch']}"


def _about(span: Passage) -> str:
    """Numbers that are meant for other commands have no separators."""
    start, stop, length = span["start"], span["stop"], span["document_tokens"]
    is_whole = stop - start == length
    tokens = counted(length, "token") if is_whole else f"tokens {start}:{stop} of {length}"
    return f"document {span['document']}, {tokens}: {origin_text(span)}"
