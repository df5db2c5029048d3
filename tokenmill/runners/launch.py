"""Start an engine, hand the caller a pipeline to fill, and run it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import UsageError
from tokenmill.runners.cores import worker_count
from tokenmill.runners.pool import Pool, start_pool
from tokenmill.runners.startup import import_beam, quiet_beam


@dataclass(frozen=True)
class LocalEngine:
    pool: Pool
    beam_options: Sequence[str]
    owns_process: bool

    @property
    def workers(self) -> int:
        return len(self.pool)

    def run(self, build: Callable[[Any], None], warm_ups: Sequence[Callable[[], object]]) -> None:
        self.pool.fork(warm_ups)
        import_beam(lean=self.owns_process)
        import apache_beam as beam

        from tokenmill.runners.direct import runner_on

        with quiet_beam():
            pipeline = beam.Pipeline(runner_on(self.pool), _options(self.beam_options))
            build(pipeline)
            pipeline.run(test_runner_api=False).wait_until_finish()


@contextmanager
def start_engine(
    runner: str, workers: int | None, beam_options: Sequence[str], owns_process: bool
) -> Iterator[LocalEngine]:
    """Entered before planning, so that workers import Beam in the meantime."""
    if runner != "direct":
        raise UsageError(f"The runner must be 'direct', not {runner!r}.")
    with start_pool(worker_count(workers), lean=True) as pool:
        yield LocalEngine(pool, beam_options, owns_process)


def _options(flags: Sequence[str]) -> Any:
    from apache_beam.options.pipeline_options import PipelineOptions

    options = PipelineOptions(["--no_pipeline_type_check", *flags])
    if flags:
        known = options.get_all_options()
        for name in options.get_all_options(retain_unknown_options=True).keys() - known.keys():
            raise UsageError(f"--{name} is neither an option of tokenmill nor one of Beam.")
    if any(flag.startswith(("--direct_num_workers", "--direct_running_mode")) for flag in flags):
        raise UsageError(
            "The local runner starts its own workers. Set their number with --workers."
        )
    return options
