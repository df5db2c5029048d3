"""The first examples of a stored dataset, for a terminal."""

from collections.abc import Iterator

from tokenmill.inspection.display import (
    MOST_TOKENS,
    decoded_runs,
    example_line,
    legend,
    sides_of,
)
from tokenmill.inspection.documents import Documents
from tokenmill.inspection.text import first_rows, row_line
from tokenmill.shards.dataset import Shards


def first_examples(shards: Shards, count: int, colour: bool) -> Iterator[str]:
    if not count:
        return
    if shards.is_text:
        for number, row in enumerate(first_rows(shards, count)):
            yield f"{f'example {number}':<11}{row_line(row, colour)}"
        return
    documents, has_masks = Documents(shards), False
    is_preference = bool(shards.index.content and shards.index.content.stored.is_preference)
    for document in range(min(count, shards.documents)):
        piece = documents.piece(document)
        has_masks = piece.mask is not None
        name = f"example {document}"
        for side in sides_of(piece.ids, piece.mask, piece.columns, is_preference):
            runs = decoded_runs(side.ids[:MOST_TOKENS], side.mask, documents.decode)
            yield f"{name:<11}{example_line(side, runs, colour)}"
    if has_masks:
        yield legend(colour)
