"""Run a recipe: plan, find what is missing, build that, and report."""

import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenmill.encoding.engine import IS_FAST, SLOW_NOTICE
from tokenmill.encoding.tokenizer import text_engine
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.pipelines.exports import check_export, run_export
from tokenmill.pipelines.plan import DatasetPlan, plan_recipe
from tokenmill.pipelines.recipe import Recipe, located, output_name
from tokenmill.pipelines.resume import Work, is_up_to_date, prepare_work
from tokenmill.runners.launch import LocalEngine, start_engine
from tokenmill.runners.progress import Meter, show_progress
from tokenmill.shards.commit import Goal
from tokenmill.shards.dataset import Dataset, Shards
from tokenmill.shards.guard import check_may_write
from tokenmill.shards.summary import one_line
from tokenmill.storage import open_folder
from tokenmill.wording import bytes_text, count_text, duration_text, printable

_LOG = logging.getLogger("tokenmill")


def run(
    recipe: Recipe,
    *,
    workers: int | None = None,
    runner: str = "direct",
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    beam_options: Sequence[str] = (),
    quiet: bool = False,
) -> dict[str, Dataset]:
    """Build whatever the recipe's datasets still lack, and return them by name.

    It returns only once every index is written. `output` takes the place of the recipe's.
    """
    if not isinstance(recipe, Recipe):
        raise UsageError("run takes a Recipe. For a file, pass Recipe.load(path).")
    with start_engine(runner, workers, beam_options, owns_process=False) as engine:
        return run_on(engine, recipe, output, overwrite, quiet)


def run_on(
    engine: LocalEngine,
    recipe: Recipe,
    output: str | os.PathLike[str] | None,
    overwrite: bool,
    quiet: bool,
) -> dict[str, Dataset]:
    started = time.monotonic()
    output = output or (recipe.output and located(recipe, recipe.output))
    if not output:
        raise UsageError("There is no output. Set output in the recipe, or pass --output.")
    root = open_folder(output, recipe.storage)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="tokenmill-")))
        jobs = [(plan, plan.goal(root, overwrite)) for plan in plan_recipe(recipe, scratch)]
        check_export(recipe, [plan for plan, _ in jobs], root)
        pending = [job for job in jobs if overwrite or not is_up_to_date(*job)]
        _claim(pending, stack)
        work = [prepare_work(plan, goal, engine.workers) for plan, goal in pending]
        if work:
            meter = Meter(sum(w.total_bytes for w in work), sum(w.earlier_bytes for w in work))
            with nullcontext() if quiet else show_progress(meter, [w.goal.workspace for w in work]):
                _execute(engine, work)
        built = {
            output_name(plan.name, split): Shards(goal.workspace.output / split)
            for plan, goal in jobs
            for split in plan.splits
        }
    exported = run_export(recipe, built, root, overwrite)
    if not quiet:
        lines = [*map(one_line, built.values()), *(f"{path}: exported" for path in exported)]
        lines.append(_closing(work, built, time.monotonic() - started))
        print(printable("\n".join(lines)), file=sys.stderr)
    return {name: Dataset(shards) for name, shards in built.items()}


def _claim(jobs: list[tuple[DatasetPlan, Goal]], locks: ExitStack) -> None:
    # Before any lock, which is a file, so that a refusal leaves nothing behind.
    for plan, goal in jobs:
        check_may_write(goal.workspace, plan.splits, goal.build, goal.overwrite)
    for _, goal in jobs:
        if not locks.enter_context(goal.workspace.run_lock()):
            raise TokenmillError(
                f"Another run is writing to {goal.workspace.output}. Wait for it, or choose "
                "another output."
            )


def _execute(engine: LocalEngine, work: Sequence[Work]) -> None:
    def build(pipeline: Any) -> None:
        from tokenmill.pipelines.graph import build_graph

        build_graph(pipeline, work)

    tokenizers = set(filter(None, (each.plan.encoder.tokenizer for each in work if each.tasks)))
    if tokenizers and not IS_FAST:
        _LOG.warning(SLOW_NOTICE)
    engine.run(build, warm_ups=[partial(text_engine, each) for each in tokenizers])


def _closing(work: Sequence[Work], built: dict[str, Shards], seconds: float) -> str:
    if not work:
        return "Up to date; nothing to do."
    kept = sum(each.earlier_bytes for each in work)
    read = sum(each.total_bytes for each in work) - kept
    tokens = sum(
        built[output_name(each.plan.name, split)].tokens
        for each in work
        for split in each.plan.splits
    ) - sum(each.earlier_tokens for each in work)
    earlier = f" Kept earlier work on {bytes_text(kept)}." if kept else ""
    return (
        f"Read {bytes_text(read)} in {duration_text(seconds)}, "
        f"at {count_text(max(tokens, 0) / seconds)} tokens/s.{earlier}"
    )
