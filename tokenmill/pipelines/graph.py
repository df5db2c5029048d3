"""The Beam graph of a recipe: one chain of fused steps for each dataset."""

from collections.abc import Sequence
from functools import partial

import apache_beam as beam

from tokenmill.batch import Batch
from tokenmill.pipelines.resume import Work
from tokenmill.runners.package import Versions, check_versions, versions
from tokenmill.shards.index import read_named_by_digest
from tokenmill.storage import Folder
from tokenmill.transforms.plumbing import BatchSteps
from tokenmill.transforms.read import ReadTasks
from tokenmill.transforms.write import WriteGoal


def build_graph(pipeline: beam.Pipeline, work: Sequence[Work], check_workers: bool = False) -> None:
    expected = versions() if check_workers else None
    for each in work:
        label = f"Build {each.plan.name.replace('/', ' > ')}"
        _ = pipeline | label >> _BuildDataset(each, expected)


class _BuildDataset(beam.PTransform):
    def __init__(self, work: Work, expected: Versions | None) -> None:
        super().__init__()
        self._work, self._expected = work, expected

    def expand(self, start: beam.pvalue.PBegin) -> beam.PCollection:
        work = self._work
        earlier = []
        if work.earlier_file:
            load = beam.FlatMap(_lines, work.goal.workspace.root, work.earlier_file)
            earlier.append(start | beam.Impulse() | "EarlierReceipts" >> load)
        batches = start | "Read" >> ReadTasks(work.tasks)
        if self._expected:
            batches |= "CheckVersions" >> BatchSteps(partial(_checked, self._expected))
        for name, step in work.plan.steps().items():
            batches |= name >> BatchSteps(step)
        return batches | "WriteChunks" >> WriteGoal(work.goal, earlier)


def _checked(expected: Versions, batch: Batch) -> Batch:
    check_versions(expected)
    return batch


def _lines(_: bytes, folder: Folder, name: str) -> list[bytes]:
    return read_named_by_digest(folder, name).splitlines()
