"""Read ahead with threads. They only fetch and verify, so they barely contend with training."""

from collections import OrderedDict
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tokenmill.reader.collate import Sample
from tokenmill.reader.order import Order
from tokenmill.reader.permute import Integers
from tokenmill.reader.samples import Samples, Stretch

_Page = tuple[list[Future[Stretch]], list[int], list[int]]


class Prefetcher:
    def __init__(self, sources: Sequence[Samples], order: Order, kept: int, threads: int) -> None:
        self._sources, self._order, self._kept = sources, order, kept
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="tokenmill")
        self._recent: list[OrderedDict[tuple[int, int], Future[Stretch]]] = [
            OrderedDict() for _ in sources
        ]

    def samples(self, pages: Iterable[Integers]) -> Generator[Sample]:
        """The sample at each position. One page is being read while the one before is used."""
        try:
            current: _Page = ([], [], [])
            for positions in pages:
                following = self._request(positions)
                yield from _delivered(current)
                current = following
            yield from _delivered(current)
        finally:
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _request(self, positions: Integers) -> _Page:
        sources, picks = self._order.pick(positions)
        keys = zip(sources.tolist(), picks.start.tolist(), picks.stop.tolist(), strict=True)
        numbers: dict[tuple[int, int, int], int] = {}  # in order of first use
        which = [numbers.setdefault(key, len(numbers)) for key in keys]
        stretches = [self._stretch(*key) for key in numbers]
        for recent in self._recent:
            while len(recent) > self._kept:
                recent.popitem(last=False)
        return stretches, which, np.subtract(picks.sample, picks.start).tolist()

    def _stretch(self, source: int, start: int, stop: int) -> Future[Stretch]:
        recent = self._recent[source]
        future = recent.pop((start, stop), None)
        future = future or self._threads.submit(self._sources[source].read, start, stop)
        if stop - start > 1:
            recent[start, stop] = future
        return future


def _delivered(page: _Page) -> Iterator[Sample]:
    futures, which, offsets = page
    ready: list[Stretch] = []
    for number, offset in zip(which, offsets, strict=True):
        if number == len(ready):
            ready.append(futures[number].result())
        yield ready[number], offset
