"""Work that a released tokenmill left must be found up to date, finished and appended to."""

import json
import sys

import pytest

from tests.golden import work
from tests.golden.as_released import contents_as_released
from tests.golden.names import public_names
from tests.support.datasets import contents, run_without_beam
from tokenmill import run

# What the release itself read and wrote when it went on from each output.
EXPECTED = json.loads((work.FOLDER / "expected.json").read_text())
# A function is known by its bytecode, so another Python rightly takes it for a changed one.
JOBS = [job for job in work.JOBS if job != "mapped" or sys.version_info[:2] == (3, 11)]
INTERRUPTED = {name: job for name, (job, *_) in work.INTERRUPTED.items() if job in JOBS}


def _go_on(job, output, runner=run_without_beam, appended=False):
    with work.input_server() as server:
        runner(work.recipe_of(job, server.url, appended), output=output, workers=1)
        return work.files_read(server)


@pytest.mark.parametrize("job", JOBS)
def test_finished_work_is_up_to_date(job, tmp_path, capsys):
    output = work.copy_of(job, tmp_path)
    _go_on(job, output, run)
    assert "Up to date" in capsys.readouterr().err
    assert contents(output) == contents(work.FOLDER / job)


@pytest.mark.parametrize("job", JOBS)
def test_finished_work_is_appended_to(job, tmp_path):
    output = work.copy_of(job, tmp_path)
    read = _go_on(job, output, appended=True)
    assert set(read) <= set(EXPECTED[job]["read"])
    assert contents_as_released(output) == EXPECTED[job]["contents"]


@pytest.mark.parametrize("name", INTERRUPTED)
def test_interrupted_work_is_finished_without_reading_more_than_is_missing(name, tmp_path):
    output, job = work.copy_of(name, tmp_path), INTERRUPTED[name]
    read = _go_on(job, output, run if name == "corpus-hashing" else run_without_beam)
    assert set(read) == set(EXPECTED[name]["read"])
    assert len(read) <= len(EXPECTED[name]["read"])
    assert contents_as_released(output) == contents(work.FOLDER / job)


def test_a_bucket_that_was_already_gathered_is_not_written_again(tmp_path):
    output = work.copy_of("corpus-gathered", tmp_path)
    (chunk,) = output.glob("out/chunk-*.bin")
    before = chunk.stat().st_ino
    _go_on("corpus", output)
    assert chunk.stat().st_ino == before


@pytest.mark.parametrize("job", JOBS)
def test_an_old_recipe_still_builds_the_same_bytes(job, tmp_path):
    _go_on(job, tmp_path)
    assert contents_as_released(tmp_path) == contents(work.FOLDER / job)


def test_no_released_name_argument_flag_or_recipe_key_is_gone():
    lists = [work.FOLDER.parents[1] / version / "names.txt" for version in ("v1", "v2")]
    released = [name for path in lists for name in path.read_text().splitlines()]
    assert len(released) > 1400
    # This default became None, which means the same for every argument that was released.
    widened = ["tokenmill.transforms.Read(text_by) defaults to 'file'"]
    assert sorted(set(released) - set(public_names())) == widened
