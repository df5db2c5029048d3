"""What the transforms share: cheap coders, and a compact way to start from a list."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import apache_beam as beam
import zstandard
from apache_beam.pvalue import AsIter

from tokenmill.batch import Batch

_PAGE_ITEMS = 20_000


class _BatchCoder(beam.coders.Coder):
    def encode(self, value: Batch) -> bytes:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def decode(self, encoded: bytes) -> Any:
        return pickle.loads(encoded)

    def estimate_size(self, value: Batch) -> int:
        # Beam samples sizes between fused steps, by default by encoding the whole batch.
        return int(value.rows.get_total_buffer_size())

    def to_type_hint(self) -> type:
        return Batch


beam.coders.registry.register_coder(Batch, _BatchCoder)


class BatchSteps(beam.PTransform):
    """Plain functions from a batch to a batch, applied in turn."""

    def __init__(self, *functions: Callable[[Batch], Batch]) -> None:
        super().__init__()
        self._functions = functions

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        for number, function in enumerate(self._functions, 1):
            batches |= f"Step {number}" >> beam.ParDo(_Apply(function)).with_output_types(Batch)
        return batches


class _Apply(beam.DoFn):
    def __init__(self, function: Callable[[Batch], Batch]) -> None:
        self._function = function

    def process(self, batch: Batch) -> Iterator[Batch]:
        yield self._function(batch)


class Spread(beam.PTransform):
    """`Create` for long lists: compressed in the job's graph, then spread over the workers."""

    def __init__(self, items: Sequence[Any], after: Sequence[beam.PCollection] = ()) -> None:
        super().__init__()
        self._after = after
        pickled = list(map(pickle.dumps, items))
        self._pages = [
            zstandard.compress(pickle.dumps(pickled[start : start + _PAGE_ITEMS]))
            for start in range(0, len(items), _PAGE_ITEMS)
        ]

    def expand(self, start: beam.pvalue.PBegin) -> beam.PCollection:
        # `Create` would put three copies of the pages in the graph.
        pickled = start | Plan(partial(_unpack, self._pages), *self._after)
        return pickled | beam.Map(_load).with_output_types(Any)


class Plan(beam.PTransform):
    """Call a function once with all of some collections, and spread what it yields."""

    def __init__(self, function: Callable[..., Iterable[Any]], *inputs: beam.PCollection) -> None:
        super().__init__()
        self._function, self._inputs = function, [AsIter(each) for each in inputs]

    def expand(self, start: beam.pvalue.PBegin) -> beam.PCollection:
        function = self._function
        planned = beam.FlatMap(lambda _, *inputs: function(*inputs), *self._inputs)
        return start | beam.Impulse() | "Plan" >> planned | beam.Reshuffle()


def _unpack(pages: Sequence[bytes], *awaited: Any) -> Iterator[bytes]:
    for page in pages:
        yield from pickle.loads(zstandard.decompress(page))


def _load(item: bytes) -> Any:
    return pickle.loads(item)
