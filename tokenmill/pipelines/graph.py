"""The Beam graph of a recipe: one chain of fused steps for each dataset."""

from collections.abc import Sequence

import apache_beam as beam

from tokenmill.pipelines.resume import Work
from tokenmill.shards.index import read_named_by_digest
from tokenmill.storage import Folder
from tokenmill.transforms.encode import format_by_source
from tokenmill.transforms.plumbing import batch_step
from tokenmill.transforms.read import ReadTasks
from tokenmill.transforms.write import WriteGoal


def build_graph(pipeline: beam.Pipeline, work: Sequence[Work]) -> None:
    for each in work:
        _ = pipeline | f"Build {each.plan.name.replace('/', ' > ')}" >> _BuildDataset(each)


class _BuildDataset(beam.PTransform):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def expand(self, start: beam.pvalue.PBegin) -> beam.PCollection:
        work, plan = self._work, self._work.plan
        earlier = []
        if work.earlier_file:
            load = beam.FlatMap(_lines, plan.workspace.root, work.earlier_file)
            earlier.append(start | beam.Impulse() | "EarlierReceipts" >> load)
        return (
            start
            | "Read" >> ReadTasks(work.tasks)
            | "Format" >> format_by_source(plan.rules)
            | "Tokenize" >> batch_step(plan.encoder.encode)
            | "WriteChunks" >> WriteGoal(plan.goal, earlier)
        )


def _lines(_: bytes, folder: Folder, name: str) -> list[bytes]:
    return read_named_by_digest(folder, name).splitlines()
