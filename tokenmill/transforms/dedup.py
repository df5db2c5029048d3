"""Find what to drop. Only hashes cross Beam's shuffle, in one array for each partition."""

from collections.abc import Sequence

import apache_beam as beam
import msgspec

from tokenmill.corpus.dedup import Message, Sieve
from tokenmill.transforms.plumbing import Plan


class JudgeBatches(beam.PTransform):
    """Writes each formatted batch's verdict. Its output is only for waiting on."""

    def __init__(self, sieve: Sieve, earlier: Sequence[beam.PCollection]) -> None:
        super().__init__()
        self._sieve, self._earlier = sieve, earlier

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        sieve, decoded = self._sieve, self._sieve.workspace.hash_receipts.decoded
        fresh = batches | "Hash" >> beam.Map(lambda b: msgspec.json.encode(sieve.hash_batch(b)))
        plan = Plan(lambda *groups: sieve.plan_groups(decoded(*groups)), fresh, *self._earlier)
        return (
            batches.pipeline
            | "Groups" >> plan
            | "Scatter" >> beam.FlatMap(sieve.scatter).with_output_types(Message)
            | "ByHash" >> beam.GroupByKey()
            | "Judge" >> beam.FlatMapTuple(sieve.judge).with_output_types(Message)
            | "ByGroup" >> beam.GroupByKey()
            | "Verdicts" >> beam.MapTuple(lambda _, messages: sieve.write_verdicts(messages))
        )
