"""Run a recipe: plan, find what is missing, build that, and report."""

import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from tokenmill.curation.passes import CorpusPass
from tokenmill.dataset import Dataset
from tokenmill.errors import TokenmillError, UsageError, WorkGoneError
from tokenmill.pipelines import WORKER_MODULES
from tokenmill.pipelines.exports import check_export, run_export
from tokenmill.pipelines.function_record import record_functions
from tokenmill.pipelines.job import Job
from tokenmill.pipelines.parts import Assignment, Part, PartResult, do_part
from tokenmill.pipelines.recipe import Recipe, output_name
from tokenmill.pipelines.result import Result, result_of
from tokenmill.pipelines.resume import is_committed, is_up_to_date, resumed, warn_of_corrected_masks
from tokenmill.pipelines.waves import Waves
from tokenmill.runners.engine import Engine, Graph, Needs, Request, WorkerLostError
from tokenmill.runners.launch import start_engine
from tokenmill.runners.progress import Meter, show_progress, tell
from tokenmill.settings import located
from tokenmill.shards.dataset import Shards
from tokenmill.shards.index import DamageError
from tokenmill.storage import open_folder
from tokenmill.tokenizing.backend import IS_FAST, SLOW_NOTICE
from tokenmill.tokenizing.tokenizer import text_backend
from tokenmill.wording import bytes_text, count_text, duration_text, printable
from tokenmill.work.receipts import BatchReceipt, Receipts

_LOG = logging.getLogger("tokenmill")
_TRIES_WITHOUT_PROGRESS = 3
_ACTIVITIES = {"Clean": "cleaning", "Tokenize": "tokenizing"}
_AFTER_A_PART = "Once all parts have ended, the same command without --part finishes the rest."


class Order(NamedTuple):
    """What to build of a recipe, and where."""

    output: str | os.PathLike[str] | None = None
    overwrite: bool = False
    quiet: bool = False
    only: Sequence[str] = ()
    part: Part | None = None


def run(
    recipe: Recipe,
    *,
    workers: int | None = None,
    runner: str = "direct",
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    beam_options: Sequence[str] = (),
    quiet: bool = False,
    detach: bool = False,
    send_keys: bool = False,
    only: str | Sequence[str] | None = None,
) -> dict[str, Dataset]:
    """Build whatever the recipe's datasets still lack, and return them by name.

    It returns only once every index is written, and is always safe to repeat.

    Args:
        recipe: What to build.
        workers: How many cores to use. The default is all that the engine has.
        runner: The engine: `direct` for this machine, `flink`, `dataflow` or `portable`.
        output: A folder or URL to take the place of the recipe's.
        overwrite: Whether to build everything again, and replace the datasets that are there.
        beam_options: Flags for Beam, such as `--flink_master=HOST:PORT`.
        quiet: Whether to leave out the progress and the summary.
        detach: On Dataflow, whether to return an empty dict as soon as the job is submitted.
        send_keys: On Dataflow, whether keys in the storage options may be stored with the job.
        only: The datasets to build, with those that they are made from. The default is all.
            `overwrite` then applies only to the named ones.
    """
    if not isinstance(recipe, Recipe):
        raise UsageError("run takes a Recipe. For a file, pass Recipe.load(path).")
    names = [only] if isinstance(only, str) else list(only or ())
    if only is not None and not names:
        raise UsageError("only names no dataset. Leave it out to build them all.")
    request = Request(workers, beam_options, detach=detach, send_keys=send_keys)
    with start_engine(runner, request, WORKER_MODULES) as engine:
        return run_on(engine, recipe, output, overwrite, quiet, names)


def run_on(
    engine: Engine,
    recipe: Recipe,
    output: str | os.PathLike[str] | None,
    overwrite: bool,
    quiet: bool,
    only: Sequence[str] = (),
) -> dict[str, Dataset]:
    result = build(engine, recipe, Order(output, overwrite, quiet, only))
    if result.status == "unfinished":
        return {}
    return {name: Dataset(each.shards) for name, each in result.outputs.items() if each.shards}


def build(engine: Engine, recipe: Recipe, order: Order) -> Result:
    started = time.monotonic()
    output = order.output or (recipe.output and located(recipe.folder, recipe.output))
    if not output:
        raise UsageError("There is no output. Set output in the recipe, or pass --output.")
    root = open_folder(output, recipe.storage)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="tokenmill-")))
        waves = Waves(recipe, root, order.only, order.overwrite, scratch)
        done: list[Job] = []
        shares: dict[str, PartResult] = {}
        while pending := _next_wave(engine, waves, order, stack):
            if order.part:
                shares = _do_part(engine, waves, pending, order.part, order.quiet)
                break
            pending = [resumed(job, engine.workers) for job in pending]
            with _shown(_meters(pending), order.quiet):
                if not _finish(engine, pending, order.quiet):
                    return result_of(waves, shares)
            waves.finished.update(job.name for job in pending)
            done += pending
        result = result_of(waves, shares)
    for notice in dict.fromkeys(n for each in result.outputs.values() for n in each.notices):
        _LOG.warning("%s", notice)
    built = {name: each.shards for name, each in result.outputs.items() if each.shards}
    if not order.part:
        result = replace(result, exported=run_export(recipe, built, root, order.overwrite))
    if not order.quiet:
        closing = _AFTER_A_PART if shares else _closing(done, built, time.monotonic() - started)
        tell(printable("\n".join([*result.lines(), closing])))
    return result


def _next_wave(engine: Engine, waves: Waves, order: Order, locks: ExitStack) -> list[Job]:
    """Plan what can be planned, refuse its mistakes, and claim the outputs that lack something."""
    is_first, jobs = not waves.jobs, waves.plan()
    pending = [job for job in jobs if job.name not in waves.finished]
    checked = [*jobs, *(waves.rehearse() if is_first else ())]
    check_export(waves.recipe, jobs, waves.root)
    if jobs:
        engine.check(_needs(waves, checked, order.overwrite))
    for job in (job for job in jobs if job.name in waves.finished):
        warn_of_corrected_masks(job)
        if not order.part:
            _tidy(job)
    _claim(pending, locks, order)
    return pending


def _do_part(
    engine: Engine, waves: Waves, jobs: Sequence[Job], part: Part, quiet: bool
) -> dict[str, PartResult]:
    shares = {}
    for job in jobs:
        try:
            shares[job.name] = do_part(job, part, _PartWorkers(engine, jobs, quiet))
        except WorkGoneError:
            if not is_up_to_date(job):
                raise
            _LOG.warning("Another job finished the same work first.")
            waves.up_to_date.add(job.name)
            waves.finished.add(job.name)
        except DamageError as error:
            error.add_note("Run the command without --part, which redoes damaged work.")
            raise
    return shares


@dataclass(frozen=True)
class _PartWorkers:
    engine: Engine
    jobs: Sequence[Job]
    quiet: bool

    @property
    def count(self) -> int:
        return self.engine.workers

    def do(self, job: Job, assignment: Assignment) -> None:
        def add(pipeline: Any) -> None:
            from tokenmill.pipelines.part_graph import add_assignment

            add_assignment(assignment, pipeline)

        meter = _meter(job, assignment.receipts, assignment.total_bytes, assignment.done_bytes)
        with _shown([replace(meter, sequel="ending")], self.quiet):
            self.engine.run(Graph([add], _warm_ups(self.jobs), tell))

    def exchange(self, job: Job, step: CorpusPass, receipts: Sequence[BatchReceipt]) -> None:
        def add(pipeline: Any) -> None:
            from tokenmill.pipelines.part_graph import add_exchange

            add_exchange(step, receipts, pipeline)

        self.engine.run(Graph([add], _warm_ups(self.jobs), tell))


def _shown(meters: Sequence[Meter], quiet: bool) -> AbstractContextManager[None]:
    return nullcontext() if quiet or not sys.stderr else show_progress(meters)


def _needs(waves: Waves, jobs: Sequence[Job], overwrite: bool) -> Needs:
    root = waves.root
    files = (file for job in jobs for source in job.sources.values() for file in source.files)
    sources = (source for job in jobs for source in job.settings.sources if source.enabled)
    models = {place: path for job in jobs for place, path in job.model_places.items()}
    return Needs(
        places=models | {file.place: file.info.path for file in files} | {root.place: root.path},
        in_memory=any(source.dataset is not None for source in sources),
        exports=waves.recipe.export is not None,
        overwrites=overwrite,
        waiting=waves.waiting,
    )


def _claim(jobs: Sequence[Job], locks: ExitStack, order: Order) -> None:
    # This comes before any lock, which is a file, so that a refusal leaves nothing behind.
    for job in jobs:
        try:
            job.sink.check_may_write(job.splits, job.record)
        except TokenmillError as error:
            if order.overwrite and not job.sink.overwrite:
                error.add_note(f"--overwrite applies to {job.name} only if --only names it too.")
            raise
    for job in jobs:
        if not locks.enter_context(job.workspace.run_lock(shared=order.part is not None)):
            raise TokenmillError(
                f"Another run is writing to {job.workspace.output}. Wait for it, or choose "
                "another output."
            )


def _tidy(job: Job) -> None:
    """Scratch files outlive a run that was killed just after it wrote the index."""
    if job.workspace.scratch_files():
        with job.workspace.run_lock() as is_alone:
            if is_alone:
                job.workspace.clear_scratch()
    with suppress(TokenmillError):  # A finished output may be read-only by now.
        record_functions(job.workspace, job.sources)


def _meters(jobs: Sequence[Job]) -> list[Meter]:
    return [
        _meter(job, left.receipts, left.total_bytes, left.earlier_bytes)
        for job in jobs
        for left in job.passes
    ]


def _meter(job: Job, receipts: Receipts[Any], total_bytes: int, done_bytes: int) -> Meter:
    """Name a pass by the costliest thing that it does."""
    activity, sequel = "writing", job.sink.finishing
    for name, step in job.steps.items():
        activity = _ACTIVITIES.get(name, activity)
        if isinstance(step, CorpusPass):
            if step.receipts.folder == receipts.folder:
                activity, sequel = "hashing" if activity == "writing" else activity, "comparing"
                break
            activity = "writing" if step.spools else activity
    return Meter(job.name, activity, sequel, receipts, total_bytes, done_bytes)


def _finish(engine: Engine, jobs: Sequence[Job], quiet: bool) -> bool:
    """After a lost worker or a damaged file, submit what is missing for as long as that helps."""
    tries, before = 0, _progress(jobs)
    while True:
        try:
            return _execute(engine, jobs, quiet)
        except WorkGoneError:
            # Another run's dataset may be the very one that `overwrite` was meant to replace.
            if any(job.sink.overwrite or not is_up_to_date(job) for job in jobs):
                raise
            _LOG.warning("Another job finished the same work first.")
            for job in jobs:
                job.workspace.clear_scratch()
            return True
        except (WorkerLostError, DamageError) as error:
            is_damage = isinstance(error, DamageError)
            jobs = [
                resumed(job, engine.workers, is_damage) for job in jobs if not is_committed(job)
            ]
            if not jobs:
                return True
            now = _progress(jobs)
            tries, before = 0 if now > before else tries + 1, max(now, before)
            if tries == _TRIES_WITHOUT_PROGRESS:
                raise
            cause = getattr(error, "cause", "Some unfinished work was damaged.")
            _LOG.warning("%s Submitting what is still missing.", cause)


def _progress(jobs: Sequence[Job]) -> tuple[int, int]:
    """Measure the work in a way that grows with any that is finished."""
    files = (
        path for job in jobs for path in job.workspace.scratch_files() if "/earlier-" not in path
    )
    return -len(jobs), sum(len(job.passes[-1].done) for job in jobs) + len(list(files))


def _execute(engine: Engine, jobs: Sequence[Job], quiet: bool) -> bool:
    def add(job: Job, pipeline: Any) -> None:
        from tokenmill.pipelines.graph import add_job  # It imports Beam, as the workers now do.

        add_job(job, not engine.is_local, pipeline)

    warm_ups = _warm_ups([job for job in jobs if job.passes[-1].tasks])
    parts = [partial(add, job) for job in jobs]
    return engine.run(Graph(parts, warm_ups, _LOG.info if quiet else tell))


def _warm_ups(jobs: Sequence[Job]) -> list[Callable[[], object]]:
    tokenizers = {job.encoding.encoder.tokenizer for job in jobs} - {None}
    if tokenizers and not IS_FAST:
        _LOG.warning(SLOW_NOTICE)
    return [partial(text_backend, each) for each in tokenizers]


def _closing(jobs: Sequence[Job], built: dict[str, Shards], seconds: float) -> str:
    if not jobs:
        return "Up to date; nothing to do."
    last = [job.passes[-1] for job in jobs]
    kept = sum(left.earlier_bytes for left in last)
    read = sum(left.total_bytes for left in last) - kept
    tokens = sum(built[output_name(job.name, split)].tokens for job in jobs for split in job.splits)
    tokens -= sum(left.earlier_tokens for left in last)
    earlier = f" Kept earlier work on {bytes_text(kept)}." if kept else ""
    has_tokens = any("Tokenize" in job.steps for job in jobs)
    rate = f", at {count_text(max(tokens, 0) / seconds)} tokens/s" if has_tokens else ""
    return f"Read {bytes_text(read)} in {duration_text(seconds)}{rate}.{earlier}"
