import os
import re
import sys
from pathlib import Path

import pytest

from tests.jobs.schedulers import built
from tests.jobs.test_parts import write_array_recipe
from tests.support.datasets import contents
from tests.support.manual import ROOT, example, replaced, run_shell
from tokenmill import Recipe


def submit(script, **keys):
    """Returns each job's log, having checked that the output is that of a single run."""
    recipe = write_array_recipe(Path.cwd(), **keys)
    Path("sbatch").write_text(
        f'#!/bin/sh\nexec {sys.executable} {ROOT}/tests/jobs/sbatch.py "$@"\n'
    )
    Path("sbatch").chmod(0o755)
    script = replaced(script, {"/16": "/2", "--cpus-per-task=8": "--cpus-per-task=1"})
    run_shell(script, os.environ | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"})
    built(Recipe.load(recipe), "single")
    assert contents("out") == contents("single")
    logs = [path.read_text() for path in sorted(Path().glob("slurm-*.out"))]
    assert [log.splitlines()[0] for log in logs[1:]] == [
        f"after afterany:{job}" for job in range(1, len(logs))
    ]
    assert "Read 0 B" in logs[-1]
    return [re.findall(r"share of pass (\d of \d) is done", log) for log in logs]


@pytest.mark.slow
def test_an_array():
    script = replaced(example("docs/scaling.md", "--array=0-15"), {"0-15": "0-1"})
    assert submit(script) == [["1 of 1"] * 2, []]


@pytest.mark.slow
def test_an_array_for_each_pass():
    script = replaced(example("docs/scaling.md", "for pass in"), {"1-16": "1-2"})
    assert submit(script, dedup=True) == [["1 of 2"] * 2, ["2 of 2"] * 2, []]
