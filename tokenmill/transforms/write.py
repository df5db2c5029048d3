"""Write chunks, merge the small ones or shuffle all, and publish the index."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import apache_beam as beam
import msgspec
from apache_beam.pvalue import AsIter

from tokenmill.batch import Batch
from tokenmill.corpus import shuffle as shuffling
from tokenmill.errors import UsageError
from tokenmill.storage import Options, open_folder
from tokenmill.transforms.plumbing import Plan
from tokenmill.writer.commit import Goal, commit, plan_merges
from tokenmill.writer.guard import check_may_write
from tokenmill.writer.receipts import Made, Receipt
from tokenmill.writer.workspace import Build, Workspace
from tokenmill.writer.write import (
    DEFAULT_CHUNK_TOKENS,
    MOST_CHUNK_TOKENS,
    write_batch,
    write_merge,
)


class WriteChunks(beam.PTransform):
    """Write tokenized batches as one dataset. Yields its path once the index is there."""

    def __init__(
        self,
        output: str | os.PathLike[str],
        *,
        chunk_tokens: int = DEFAULT_CHUNK_TOKENS,
        shuffle: bool = False,
        seed: int = 0,
        overwrite: bool = False,
        storage: Options = None,
    ) -> None:
        super().__init__()
        if not 1 <= chunk_tokens <= MOST_CHUNK_TOKENS:
            raise UsageError(f"chunk_tokens must be from 1 to {MOST_CHUNK_TOKENS:,}.")
        if not isinstance(seed, int):
            raise UsageError(f"seed must be a whole number, not {seed!r}.")
        workspace = Workspace(open_folder(output, storage))
        self._goal = Goal(workspace, chunk_tokens, overwrite, seed if shuffle else None)
        check_may_write(workspace, [""], self._goal.build, overwrite)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        return batches | WriteGoal(self._goal)


class WriteGoal(beam.PTransform):
    """Only receipts leave the first step, so tokens never cross Beam's shuffle."""

    def __init__(self, goal: Goal, earlier: Sequence[beam.PCollection] = ()) -> None:
        super().__init__()
        self._goal, self._earlier = goal, earlier

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        # The build lists every file, and only the commit needs it.
        goal = replace(self._goal, build=Build())
        receipts = [batches | "Chunks" >> beam.Map(_write, goal), *self._earlier]
        finish = _merged if goal.shuffle_seed is None else _shuffled
        made = finish(batches.pipeline, goal, receipts)
        committing = beam.Map(_commit, self._goal, AsIter(made), *map(AsIter, receipts))
        return batches.pipeline | beam.Impulse() | "Commit" >> committing


def _merged(start: beam.Pipeline, goal: Goal, receipts: list[beam.PCollection]) -> beam.PCollection:
    merges = start | "Merges" >> _planned(plan_merges, goal, receipts)
    return merges | "Merge" >> beam.Map(write_merge, goal.workspace)


def _shuffled(
    start: beam.Pipeline, goal: Goal, receipts: list[beam.PCollection]
) -> beam.PCollection:
    piles = start | "Piles" >> _planned(shuffling.plan_piles, goal, receipts)
    for rounds_left in range(shuffling.ROUNDS, 0, -1):
        piles |= f"Deal {rounds_left}" >> _Deal(goal.workspace, rounds_left)
    return (
        piles
        | beam.FlatMap(shuffling.plan_gathers)
        | beam.Reshuffle()
        | "Gather" >> beam.Map(shuffling.gather, goal.workspace, goal.chunk_tokens)
    )


def _planned(
    plan: Callable[[Goal, list[Receipt]], Iterable[Any]],
    goal: Goal,
    receipts: list[beam.PCollection],
) -> Plan:
    return Plan(lambda *groups: plan(goal, goal.workspace.receipts.decoded(*groups)), *receipts)


class _Deal(beam.PTransform):
    def __init__(self, workspace: Workspace, rounds_left: int) -> None:
        super().__init__()
        self._workspace, self._rounds_left = workspace, rounds_left

    def expand(self, piles: beam.PCollection) -> beam.PCollection:
        return (
            piles
            | beam.FlatMap(shuffling.plan_deals, self._rounds_left)
            | beam.Reshuffle()
            | beam.Map(shuffling.deal, self._workspace)
            | beam.Map(_by_name)
            | beam.GroupByKey()
            | beam.MapTuple(lambda _, same: shuffling.join(same))
        )


def _by_name(pile: shuffling.Pile) -> tuple[str, shuffling.Pile]:
    return pile.buckets.name, pile


def _write(batch: Batch, goal: Goal) -> bytes:
    receipt = write_batch(batch, goal.workspace, goal.chunk_tokens, goal.shuffle_seed)
    return msgspec.json.encode(receipt)


def _commit(_: bytes, goal: Goal, made: Iterable[Made], *receipts: Iterable[bytes]) -> str:
    commit(goal, goal.workspace.receipts.decoded(*receipts), made)
    return str(goal.workspace.output)
