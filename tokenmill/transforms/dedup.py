"""Find what to drop. Only hashes cross Beam's shuffle, in one array for each partition."""

from collections.abc import Iterable, Iterator
from itertools import chain

import apache_beam as beam

from tokenmill.corpus.dedup import Group, Message, Sieve
from tokenmill.shards.receipts import Hashed
from tokenmill.transforms.plumbing import Plan


class JudgeBatches(beam.PTransform):
    """Writes each formatted batch's verdict. Its output is only for waiting on."""

    def __init__(self, sieve: Sieve, earlier_file: str | None) -> None:
        super().__init__()
        self._sieve, self._earlier_file = sieve, earlier_file

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        sieve, earlier_file = self._sieve, self._earlier_file

        def plan(fresh: Iterable[Hashed]) -> Iterator[Group]:
            return sieve.plan_groups(chain(fresh, sieve.workspace.hashed.kept(earlier_file)))

        return (
            batches.pipeline
            | "Groups" >> Plan(plan, batches | "Hash" >> beam.Map(sieve.hash_batch))
            | "Scatter" >> beam.FlatMap(sieve.scatter).with_output_types(Message)
            | "ByHash" >> beam.GroupByKey()
            | "Judge" >> beam.FlatMapTuple(sieve.judge).with_output_types(Message)
            | "ByGroup" >> beam.GroupByKey()
            | "Verdicts" >> beam.MapTuple(lambda _, messages: sieve.write_verdicts(messages))
        )
