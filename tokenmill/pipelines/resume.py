"""Find what an output still lacks."""

from dataclasses import dataclass, replace

import msgspec

from tokenmill.hashing import fingerprint
from tokenmill.pipelines.plan import DatasetPlan
from tokenmill.shards.commit import Goal, files_of
from tokenmill.shards.guard import existing_index
from tokenmill.shards.layout import DATASET_FILE
from tokenmill.shards.workspace import OVERWRITING, Receipt, Stock, whole_units
from tokenmill.sources.units import Task, plan_tasks


@dataclass(frozen=True)
class Work:
    plan: DatasetPlan
    goal: Goal
    tasks: list[Task]
    total_bytes: int
    earlier_bytes: int
    earlier_tokens: int
    earlier_file: str | None  # in the workspace: the receipts that still hold, one on each line


def is_up_to_date(plan: DatasetPlan, goal: Goal) -> bool:
    workspace = goal.workspace
    earlier = workspace.read_build()
    if earlier is None or earlier.plan != goal.build.plan or earlier.retired:
        return False
    for split in plan.splits:
        index, sizes = existing_index(workspace, split), (workspace.output / split).sizes()
        if index is None or index.updated_at != earlier.indexes.get(split):
            return False
        if files_of(index) != set(filter(DATASET_FILE.fullmatch, sizes)):
            return False
        if any(sizes[chunk.filename] != chunk.chunk_bytes for chunk in index.chunks):
            return False
    return True


def prepare_work(plan: DatasetPlan, goal: Goal, workers: int) -> Work:
    """The caller holds the run lock."""
    workspace = goal.workspace
    if goal.overwrite:
        _forget_once(goal)
    if tokenizer := plan.encoder.tokenizer:
        plan = replace(plan, encoder=replace(plan.encoder, tokenizer=tokenizer.kept_in(workspace)))
    receipts = _receipts_that_hold(plan, goal)
    whole = whole_units(receipts)
    done: dict[str, list[int]] = {}
    for receipt in receipts:
        done.setdefault(receipt.unit, []).append(receipt.key[3])
    left = [unit for unit in plan.units if not whole.get(unit.key)]
    return Work(
        plan,
        goal,
        plan_tasks(left, workers, done),
        total_bytes=sum(unit.stored_bytes for unit in plan.units),
        earlier_bytes=sum(receipt.stored_bytes for receipt in receipts),
        earlier_tokens=sum(receipt.tokens for receipt in receipts),
        earlier_file=workspace.keep_receipts(receipts) if receipts else None,
    )


def _forget_once(goal: Goal) -> None:
    """A forced rebuild starts from nothing, but resumes like any job if it is interrupted."""
    workspace, mark = goal.workspace, fingerprint(goal.build.settings).encode()
    if workspace.root.read(OVERWRITING) != mark:
        workspace.receipts.delete(workspace.receipt_names())
        workspace.root.write(OVERWRITING, mark)


def _receipts_that_hold(plan: DatasetPlan, goal: Goal) -> list[Receipt]:
    workspace, stock = goal.workspace, Stock(goal.workspace)
    units = {unit.fingerprint: unit for unit in plan.units}
    names = workspace.receipt_names()
    holding = [
        msgspec.structs.replace(receipt, units_in_source=units[receipt.unit].units_in_source)
        for receipt in workspace.read_receipts(names)
        if receipt.unit in units and stock.backs(receipt)
    ]
    # Progress counts receipts as they appear, so those of work to be redone must go first.
    workspace.receipts.delete(set(names) - {receipt.name for receipt in holding})
    return holding
