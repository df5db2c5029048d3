"""The Beam graph of a recipe: one chain of fused steps for each dataset."""

from collections.abc import Sequence

import apache_beam as beam

from tokenmill.pipelines.resume import Work
from tokenmill.shards.index import read_named_by_digest
from tokenmill.storage import Folder
from tokenmill.transforms.plumbing import BatchSteps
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
        work = self._work
        earlier = []
        if work.earlier_file:
            load = beam.FlatMap(_lines, work.goal.workspace.root, work.earlier_file)
            earlier.append(start | beam.Impulse() | "EarlierReceipts" >> load)
        batches = start | "Read" >> ReadTasks(work.tasks)
        for name, step in work.plan.steps().items():
            batches |= name >> BatchSteps(step)
        return batches | "WriteChunks" >> WriteGoal(work.goal, earlier)


def _lines(_: bytes, folder: Folder, name: str) -> list[bytes]:
    return read_named_by_digest(folder, name).splitlines()
