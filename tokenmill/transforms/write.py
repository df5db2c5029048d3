"""Write chunks, merge the small ones, and publish the index."""

import os
from collections.abc import Iterable, Iterator, Sequence

import apache_beam as beam
import msgspec
from apache_beam.pvalue import AsIter

from tokenmill.batch import Batch
from tokenmill.encoding.packing import pack_rows
from tokenmill.errors import UsageError
from tokenmill.shards.commit import Goal, commit, plan_merges
from tokenmill.shards.guard import check_may_write
from tokenmill.shards.workspace import Receipt, Workspace, Written
from tokenmill.shards.write import (
    DEFAULT_CHUNK_TOKENS,
    MOST_CHUNK_TOKENS,
    Merge,
    write_batch,
    write_merge,
)
from tokenmill.storage import Options, open_folder


class WriteChunks(beam.PTransform):
    """Write tokenized batches as one dataset. Yields its path once the index is there."""

    def __init__(
        self,
        output: str | os.PathLike[str],
        *,
        chunk_tokens: int = DEFAULT_CHUNK_TOKENS,
        overwrite: bool = False,
        storage: Options = None,
    ) -> None:
        super().__init__()
        if not 1 <= chunk_tokens <= MOST_CHUNK_TOKENS:
            raise UsageError(f"chunk_tokens must be from 1 to {MOST_CHUNK_TOKENS:,}.")
        self._goal = Goal(Workspace(open_folder(output, storage)), chunk_tokens, overwrite)
        check_may_write(self._goal.workspace, [""], self._goal.build, overwrite)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        return batches | WriteGoal(self._goal)


class WriteGoal(beam.PTransform):
    """Only receipts leave the first step, so tokens never cross a shuffle."""

    def __init__(self, goal: Goal, earlier: Sequence[beam.PCollection] = ()) -> None:
        super().__init__()
        self._goal, self._earlier = goal, earlier

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        goal = self._goal
        fresh = batches | "Chunks" >> beam.Map(_write, goal.workspace, goal.chunk_tokens)
        receipts = [AsIter(each) for each in (fresh, *self._earlier)]
        once = batches.pipeline | beam.Impulse()
        merged = (
            once
            | "PlanMerges" >> beam.FlatMap(_plan_merges, goal, *receipts)
            | beam.Reshuffle()
            | "Merge" >> beam.Map(_merge, goal.workspace)
        )
        return once | "Commit" >> beam.Map(_commit, goal, AsIter(merged), *receipts)


def _write(batch: Batch, workspace: Workspace, chunk_tokens: int) -> bytes:
    return msgspec.json.encode(write_batch(batch, workspace, chunk_tokens))


def _plan_merges(_: bytes, goal: Goal, *receipts: Iterable[bytes]) -> Iterator[bytes]:
    return map(msgspec.json.encode, plan_merges(goal, _decoded(receipts)))


def _merge(merge: bytes, workspace: Workspace) -> bytes:
    return msgspec.json.encode(
        write_merge(msgspec.json.decode(merge, type=Merge), workspace, pack_rows)
    )


def _commit(_: bytes, goal: Goal, merged: Iterable[bytes], *receipts: Iterable[bytes]) -> str:
    written = dict(msgspec.json.decode(each, type=tuple[str, Written]) for each in merged)
    commit(goal, _decoded(receipts), written)
    return str(goal.workspace.output)


def _decoded(groups: Iterable[Iterable[bytes]]) -> Iterator[Receipt]:
    return (msgspec.json.decode(each, type=Receipt) for group in groups for each in group)
