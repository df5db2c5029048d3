"""`tokenmill.trace`: from a document or a training step back to source files and rows."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from math import prod
from typing import TYPE_CHECKING, Any

from tokenmill.errors import UsageError
from tokenmill.inspection.documents import Documents
from tokenmill.inspection.saved import datasets_among, state_in, stream_of
from tokenmill.inspection.selection import (
    last_positions,
    positions_of_step,
    steps_of,
    warn_of_guesses,
)
from tokenmill.inspection.spans import Passage, document_span, spans_at
from tokenmill.reader.checks import whole
from tokenmill.reader.state import State
from tokenmill.reader.stream import Stream, digest_in_state
from tokenmill.settings import Location
from tokenmill.shards.dataset import Shards
from tokenmill.storage import Options, open_folder
from tokenmill.wording import counted

if TYPE_CHECKING:  # Importing it would import torch.
    from tokenmill.reader.loader import TokenLoader


def trace(
    target: "Location | TokenLoader | Mapping[str, Any]",
    *,
    document: int | None = None,
    step: int | None = None,
    last: int | None = None,
    world_size: int | None = None,
    batch_size: int | None = None,
    data: Location | Iterable[Location] = (),
    storage_options: Mapping[str, Any] | None = None,
) -> list[Passage]:
    """Tell where tokens came from, with their text, in a dict for each document or part of one.

    Give a dataset's path and a `document`. Or give a loader or a saved state, for the samples of
    all ranks in its last step, in `step` (from 0), or among the `last` so many. Nothing is
    replayed, and a loader does not move. `docs/inspecting.md` describes the arguments and keys.
    """
    places = [data] if isinstance(data, str | os.PathLike) else list(data)
    if isinstance(target, str | os.PathLike):
        if document is None or places or {step, last, world_size, batch_size} != {None}:
            raise UsageError(
                "With a dataset's path, give only document. For steps, pass a loader or its state."
            )
        return [trace_document(target, document, storage_options)]
    if document is not None:
        raise UsageError("document goes with a dataset's path, not with a loader or its state.")
    if isinstance(target, Mapping):
        return list(
            trace_state(target, step, last, world_size, batch_size, places, storage_options)
        )
    if not isinstance(getattr(target, "_stream", None), Stream):
        raise UsageError(
            "trace takes a dataset's path, a TokenLoader or a loader's state, not "
            f"{type(target).__name__}."
        )
    stream = target._stream
    if (places or storage_options) and not stream.earlier:
        raise UsageError("A loader has its data open already. Leave out data and storage_options.")
    found = datasets_among(places, stream.state(), storage_options)
    found |= {digest_in_state(source.shards): source.shards for source in stream.sources}
    sizes = (
        _given("world_size", world_size) or target._rank().world_size,
        _given("batch_size", batch_size) or stream.options.batch_size,
    )

    def trace_leg(leg: Stream, step: int | None, last: int | None) -> Iterator[Passage]:
        # The batch size often changes with the course, so the loader's own may not have held.
        is_given = world_size is not None or batch_size is not None
        holds = leg is stream or is_given or steps_of(leg, None, None).size == prod(sizes)
        ranks, rows = sizes if holds else (None, None)
        return _trace_leg(ranks, rows, leg is stream, leg, step, last)

    reopen = partial(stream_of, found=found, options=storage_options)
    return list(_trace_run(stream, step, last, reopen, trace_leg))


def trace_document(path: Location, document: int, options: Options = None) -> Passage:
    shards = Shards(open_folder(path, options))
    if (document := whole("document", document, least=0)) >= shards.documents:
        raise UsageError(
            f"{shards.folder} has no document {document}. It has "
            f"{counted(shards.documents, 'document')}, numbered from 0."
        )
    return document_span(Documents(shards), document)


def trace_state(
    saved: Any,
    step: int | None,
    last: int | None,
    world_size: int | None,
    batch_size: int | None,
    places: Iterable[Location],
    options: Options = None,
) -> Iterator[Passage]:
    if (world_size is None) != (batch_size is None):
        raise UsageError("Give the world size and the batch size together, or neither.")
    state = state_in(saved)
    reopen = partial(stream_of, found=datasets_among(places, state, options), options=options)
    trace_leg = partial(_trace_leg, world_size, batch_size, False)
    return _trace_run(reopen(state), step, last, reopen, trace_leg)


def _trace_run(
    stream: Stream,
    step: int | None,
    last: int | None,
    reopen: Callable[[State], Stream],
    trace_leg: Callable[[Stream, int | None, int | None], Iterator[Passage]],
) -> Iterator[Passage]:
    """What came before a change of course is traced in the order that applied then."""
    if step is not None and last is not None:
        raise UsageError("Give step or last, not both.")
    step, last = None if step is None else whole("step", step, least=0), _given("last", last)
    state, parts = stream.state(), []
    for number, leg in reversed(list(enumerate(state.legs))):
        start, first_step = leg.weights[0][0], state.earlier[number - 1].step if number else 0
        samples = leg.position - start
        if number and (samples == 0 if step is None else step < first_step):
            continue
        own = stream if number == len(state.earlier) else reopen(state.at_end_of(number))
        parts.append(trace_leg(own, step, last))
        if last is None or (last := last - samples) <= 0:
            break
    return chain(*reversed(parts))


def _trace_leg(
    world_size: int | None,
    batch_size: int | None,
    knows_plan: bool,
    stream: Stream,
    step: int | None,
    last: int | None,
) -> Iterator[Passage]:
    steps = steps_of(stream, _given("world_size", world_size), _given("batch_size", batch_size))
    end = stream.epochs.end
    if stream.options.stop_when_exhausted and steps.size and not stream.settings.evaluate:
        end -= (end - steps.position) % steps.size  # training takes only whole steps
    if step is None:
        positions = last_positions(steps, last, end)
    else:
        positions = positions_of_step(steps, step, end)
    warn_of_guesses(steps)
    if not knows_plan and len(stream.sources) > 1 and positions.stop > stream.position:
        logging.getLogger("tokenmill").warning(
            "This step lies after the state, so it holds only if the weights did not change in "
            "between. A later state knows of such changes."
        )
    return spans_at(stream, steps, positions)


def _given(name: str, value: int | None) -> int | None:
    return None if value is None else whole(name, value)
