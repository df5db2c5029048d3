"""The Beam graph of a recipe: for each dataset, one chain of fused steps a pass."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import apache_beam as beam

from tokenmill.batch import Batch
from tokenmill.pipelines.plan import Step
from tokenmill.pipelines.resume import Pass, Work
from tokenmill.runners.package import Versions, check_versions, versions
from tokenmill.transforms.dedup import JudgeBatches
from tokenmill.transforms.plumbing import BatchSteps
from tokenmill.transforms.read import ReadTasks
from tokenmill.transforms.write import WriteGoal
from tokenmill.writer.receipts import Receipts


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
        work, workspace = self._work, self._work.goal.workspace
        sieve, verdicts = work.plan.sieve(workspace), []
        if sieve and work.hashing:
            formatted = self._read(start, "Hash", work.hashing, work.plan.hashing_steps(), [])
            earlier = _earlier(start, "EarlierHashes", workspace.hash_receipts, work.hashing)
            verdicts.append(formatted | "Dedup" >> JudgeBatches(sieve, earlier))
        batches = self._read(start, "", work.writing, work.plan.steps(sieve), verdicts)
        earlier = _earlier(start, "EarlierReceipts", workspace.receipts, work.writing)
        return batches | "WriteChunks" >> WriteGoal(work.goal, earlier)

    def _read(
        self,
        start: beam.pvalue.PBegin,
        label: str,
        left: Pass,
        steps: Mapping[str, Step],
        after: Sequence[beam.PCollection],
    ) -> beam.PCollection:
        if self._expected:
            steps = {"CheckVersions": partial(_checked, self._expected), **steps}
        batches = start | f"{label}Read" >> ReadTasks(left.tasks, after)
        for name, step in steps.items():
            batches |= f"{label}{name}" >> BatchSteps(step)
        return batches


def _checked(expected: Versions, batch: Batch) -> Batch:
    check_versions(expected)
    return batch


def _earlier(
    start: beam.pvalue.PBegin, label: str, store: Receipts[Any], left: Pass
) -> list[beam.PCollection]:
    if not (name := left.earlier_file):
        return []
    return [
        start | label >> beam.Impulse() | f"Load{label}" >> beam.FlatMap(lambda _: store.kept(name))
    ]
