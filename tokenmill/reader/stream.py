"""The loader's logic, on NumPy arrays: a position in the global order, and the batches from it."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from math import gcd
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.reader.collate import Collator, NumpyBatch
from tokenmill.reader.mixture import LAST_POSITION, Timeline
from tokenmill.reader.order import ORDER_VERSION, Order
from tokenmill.reader.prefetch import Prefetcher
from tokenmill.reader.ranks import Rank
from tokenmill.reader.samples import Windows
from tokenmill.reader.shuffle import LANES
from tokenmill.reader.sources import filler_id
from tokenmill.reader.state import OrderSettings, State, check_resumable
from tokenmill.reader.steps import Epochs, positions_of
from tokenmill.reader.weights import continued
from tokenmill.shards.dataset import Shards
from tokenmill.wording import counted

_TOKENS_A_PAGE = 2**23
_MOST_SAMPLES_A_PAGE = 8192
_LOCAL_THREADS, _REMOTE_THREADS = 2, 16
_DIGEST_CHARACTERS = 16


@dataclass(frozen=True)
class Options:
    """What may differ between a run and its resume."""

    batch_size: int
    position_ids: bool = False
    varlen: bool = False
    epoch_samples: int | None = None
    stop_when_exhausted: bool = False


class Stream:
    def __init__(
        self,
        sources: Mapping[str, Shards],
        timeline: Timeline,
        order: OrderSettings,
        options: Options,
    ) -> None:
        if order.seq_len is None:
            raise UsageError("Plain text is read in windows, so the loader needs seq_len.")
        if order.evaluate and (len(sources) > 1 or options.epoch_samples):
            raise UsageError(
                "evaluate=True reads one dataset, whole. Use a loader for each dataset, "
                "without epoch_samples."
            )
        self.names, self.settings, self.options = list(sources), order, options
        dtype = np.result_type(*(shards.dtype for shards in sources.values()))
        width, by_document = (
            order.seq_len + order.shift_labels,
            options.position_ids or options.varlen,
        )
        self.sources = [
            Windows(s, width, order.evaluate, by_document, dtype) for s in sources.values()
        ]
        for source in self.sources:
            if not source.size.samples:
                raise TokenmillError(
                    f"{source.shards.folder} has {counted(source.shards.tokens, 'token')}, too few "
                    f"for one sample of {width:,}. Use a shorter seq_len, or more data."
                )
        pad_id = filler_id(sources.values())
        self._collator = Collator(
            options.batch_size,
            width,
            dtype,
            pad_id,
            order.shift_labels,
            by_document,
            options.varlen,
        )
        self.position = self.step = 0
        self._planned = timeline
        self._follow(timeline)

    def _follow(self, timeline: Timeline) -> None:
        self._timeline, settings = timeline, self.settings
        sizes = [source.size for source in self.sources]
        self.order = Order(sizes, timeline, settings.seed, settings.shuffle, settings.shuffle_width)
        length = self.options.epoch_samples or (sizes[0].samples if len(sizes) == 1 else None)
        stops = self.options.stop_when_exhausted or settings.evaluate
        self.epochs = Epochs(length, self.order.mixture.first_repeat() if stops else LAST_POSITION)

    def step_size(self, rank: Rank) -> int:
        size = rank.world_size * self.options.batch_size
        available = min(self.epochs.length or LAST_POSITION, self.epochs.end)
        if size > available and not self.settings.evaluate:
            raise TokenmillError(
                f"An epoch of {', '.join(self.paths)} has {counted(available, 'sample')}, too few "
                f"for one step of {rank.world_size} x {self.options.batch_size}. Use a smaller "
                "batch_size or seq_len, or more data."
            )
        return size

    def step_starts(self, rank: Rank) -> range:
        """The first position of each step that is left in this epoch."""
        size = self.step_size(rank)
        if self.settings.evaluate:
            return range(self.position, self.epochs.end, size)
        steps = self.epochs.steps_left(self.position, size)
        return range(self.position, self.position + steps * size, size)

    def batches(self, rank: Rank, step_starts: range) -> Iterator[NumpyBatch]:
        """Moves no position: the caller counts a batch once it has been consumed."""
        batch_size = self.options.batch_size
        per_page = min(_TOKENS_A_PAGE // self._collator.width, _MOST_SAMPLES_A_PAGE) // batch_size
        pages = positions_of(step_starts, rank, batch_size, max(per_page, 1), self.epochs.end)
        own_lanes = LANES // gcd(LANES, rank.world_size)
        kept = 2 * own_lanes * self.settings.shuffle_width // LANES
        is_local = all(source.shards.folder.place.is_local for source in self.sources)
        threads = _LOCAL_THREADS if is_local else _REMOTE_THREADS
        prefetcher = Prefetcher(self.sources, self.order, kept, threads)
        with closing(prefetcher.samples(pages)) as samples:
            for _ in step_starts:
                yield self._collator.collate(list(islice(samples, batch_size)))

    @property
    def paths(self) -> list[str]:
        return [str(source.shards.folder) for source in self.sources]

    def state(self) -> State:
        return State(
            ORDER_VERSION,
            self.settings,
            data=[source.shards.identity[:_DIGEST_CHARACTERS] for source in self.sources],
            paths=self.paths,
            weights=[period for period in self._timeline if period[0] < max(self.position, 1)],
            position=self.position,
            step=self.step,
        )

    def restore(self, saved: State) -> None:
        check_resumable(saved, self.state())
        self.position, self.step = saved.position, saved.step
        self._follow(continued(saved.weights, saved.position, self._planned))

    def passes(self) -> dict[str, Any]:
        position = min(self.position, self.epochs.end)
        return {
            name: self.order.mixture.drawn(number, position) / source.size.samples
            for number, (name, source) in enumerate(zip(self.names, self.sources, strict=True))
        }
