"""The records of a trace: one for each document, or part of one, in a sample."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypedDict

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.inspection.display import Run, decoded_runs
from tokenmill.inspection.documents import Documents, Piece
from tokenmill.inspection.selection import Steps
from tokenmill.reader.stream import Stream
from tokenmill.shards.dataset import Shards
from tokenmill.shards.index import DamageError, read_index
from tokenmill.shards.provenance import SourceRow

_SAMPLES_A_PAGE = 256
_REMOTE_THREADS = 16


class SamplePosition(TypedDict):
    """Where training met a span."""

    position: int | None
    step: int | None
    rank: int | None
    batch_row: int | None
    offset: int | None
    dataset_epoch: int | None


class Passage(SamplePosition, SourceRow):
    """`docs/inspecting.md` describes the keys."""

    dataset: str
    document: int
    document_tokens: int
    start: int
    stop: int
    text: str
    trained: list[list[int]] | None
    columns: dict[str, Any]
    metadata: dict[str, Any]


_NO_PLACE = SamplePosition(
    position=None, step=None, rank=None, batch_row=None, offset=None, dataset_epoch=None
)


def document_span(documents: Documents, document: int) -> Passage:
    return _span(_NO_PLACE, documents, documents.piece(document))


def spans_at(stream: Stream, steps: Steps, positions: range) -> Iterator[Passage]:
    """Find the spans by the loader's own order and cuts, so that the two cannot disagree."""
    documents = cache(lambda source: _documents_of(stream.sources[source].shards))

    def read(source: int, sample: int) -> list[Piece]:
        extents = stream.sources[source].extents(sample)
        return [piece for extent in extents for piece in documents(source).pieces(extent)]

    is_local = all(source.shards.folder.place.is_local for source in stream.sources)
    with ThreadPoolExecutor(1 if is_local else _REMOTE_THREADS) as threads:
        for first in range(0, len(positions), _SAMPLES_A_PAGE):
            page = positions[first : first + _SAMPLES_A_PAGE]
            picked, picks = stream.order.pick(np.arange(page.start, page.stop))
            sources = picked.tolist()
            opened = {source: documents(source) for source in sources}  # not by each thread
            samples = threads.map(read, sources, picks.sample.tolist())
            for position, source, pieces in zip(page, sources, samples, strict=True):
                place = _place(stream, steps, position, source)
                yield from _spans_of_sample(place, opened[source], pieces)


def _documents_of(shards: Shards) -> Documents:
    """A live loader's dataset may have changed since, which deletes its old list of inputs."""
    try:
        return Documents(shards)
    except DamageError:
        if read_index(shards.folder) == shards.index:
            raise
        raise TokenmillError(
            f"{shards.folder} was appended to, rebuilt or removed after the loader opened it, and "
            "no longer says where those tokens came from. Trace the loader's state on a copy of "
            "the earlier dataset: trace(loader.state_dict(), data=copy)."
        ) from None


def _place(stream: Stream, steps: Steps, position: int, source: int) -> SamplePosition:
    step, rank, row = steps.place(position)
    epoch = stream.order.drawn(source, position) // stream.sources[source].size.samples
    return SamplePosition(
        position=position, step=step, rank=rank, batch_row=row, offset=0, dataset_epoch=epoch
    )


def _spans_of_sample(
    place: SamplePosition, documents: Documents, pieces: list[Piece]
) -> Iterator[Passage]:
    offset = 0
    for piece in pieces:
        yield _span(place | {"offset": offset}, documents, piece)
        offset += len(piece.ids)


def _span(place: SamplePosition, documents: Documents, piece: Piece) -> Passage:
    runs = list(decoded_runs(piece.ids, piece.mask, documents.decode))
    return {
        **place,
        "dataset": str(documents.shards.folder),
        "document": piece.document,
        **piece.origin,
        "start": piece.start,
        "stop": piece.start + len(piece.ids),
        "document_tokens": piece.length,
        "text": "".join(text for text, _ in runs),
        "trained": None if piece.mask is None else list(_trained(runs)),
        "columns": piece.columns,
        "metadata": piece.metadata,
    }


def _trained(runs: Iterable[Run]) -> Iterator[list[int]]:
    start = 0
    for text, is_trained in runs:
        if is_trained:
            yield [start, start + len(text)]
        start += len(text)


def runs_of(span: Passage) -> Iterator[Run]:
    text, done = span["text"], 0
    for start, stop in span["trained"] or ():
        yield from [(text[done:start], False), (text[start:stop], True)]
        done = stop
    yield text[done:], False
