"""The Beam graphs of one part of a job array. Neither of them commits."""

from collections.abc import Sequence
from typing import Any

import apache_beam as beam
import msgspec

from tokenmill.curation.passes import CorpusPass
from tokenmill.pipelines.parts import Assignment, Stretch
from tokenmill.transforms.base import run_exchange, spread
from tokenmill.work.receipts import BatchReceipt


def add_assignment(assignment: Assignment, pipeline: beam.Pipeline) -> None:
    _ = spread(pipeline, assignment.items, ()) | beam.ParDo(_Do(assignment.stretch))


def add_exchange(
    step: CorpusPass, receipts: Sequence[BatchReceipt], pipeline: beam.Pipeline
) -> None:
    run_exchange(step, [spread(pipeline, list(map(msgspec.json.encode, receipts)), ())])


class _Do(beam.DoFn):
    def __init__(self, stretch: Stretch) -> None:
        self._stretch = stretch

    def process(self, item: Any) -> None:
        self._stretch.do(item)
