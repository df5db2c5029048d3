"""A job whose engine loses workers, with the steps called in this process."""

import pytest

from tests.runners.recipes import write_inputs, write_recipe
from tests.support.datasets import contents, run_without_beam
from tokenmill import Recipe
from tokenmill.pipelines.job import run_on
from tokenmill.runners.engine import WorkerLostError


class Hopeless:
    """Every job is lost before it does anything."""

    workers, is_local, jobs = 1, False, 0

    def check(self, needs):
        self.needs = needs

    def run(self, graph):
        self.jobs += 1
        raise WorkerLostError("It broke.", "Mend it.")


def test_it_gives_up_when_tries_bring_nothing_and_a_rerun_finishes(tmp_path):
    recipe = Recipe.load(write_recipe(tmp_path, write_inputs(tmp_path), datasets=["sft"]))
    with pytest.raises(WorkerLostError, match=r"It broke\. Mend it\."):
        run_on(engine := Hopeless(), recipe, tmp_path / "out", overwrite=False, quiet=True)

    assert engine.jobs == 3
    assert list(engine.needs.places.values()) == [str(tmp_path / "out")]
    assert contents(tmp_path / "out") == {}
    for name in ("out", "fresh"):
        run_without_beam(recipe, output=tmp_path / name)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")
