"""Give the caller a pipeline to fill, then run it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tokenmill.errors import UsageError
from tokenmill.runners.pool import start_pool
from tokenmill.runners.quiet import quiet_beam


@contextmanager
def launch(workers: int, beam_options: Sequence[str]) -> Iterator[Any]:
    with start_pool(workers) as pool, quiet_beam():
        import apache_beam as beam

        from tokenmill.runners.direct import runner_on

        pipeline = beam.Pipeline(runner_on(pool), _options(beam_options))
        yield pipeline
        pipeline.run(test_runner_api=False).wait_until_finish()


def _options(flags: Sequence[str]) -> Any:
    from apache_beam.options.pipeline_options import PipelineOptions

    options = PipelineOptions(["--no_pipeline_type_check", *flags])
    known = options.get_all_options(drop_default=False)
    for flag in flags:
        name = flag.removeprefix("--").partition("=")[0]
        if flag.startswith("--") and name not in known and name.removeprefix("no_") not in known:
            raise UsageError(f"{flag} is neither an option of tokenmill nor one of Beam.")
    return options
