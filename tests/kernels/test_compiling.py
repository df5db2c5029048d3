"""Kernels are compiled once, anywhere, and never served stale."""

import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from tests.support.manual import ROOT
from tokenmill.curation.kernels import compiling

CALLEE = """
from tokenmill.curation.kernels.compiling import subroutine
from toy.constants import STEP

@subroutine
def step(number):
    return number + STEP
"""
CALLER = """
from tokenmill.curation.kernels.compiling import kernel
from toy import callee

@kernel
def twice(number):
    return callee.step(callee.step(number))
"""
CONSTANTS_FROM_TABLES = """
from pathlib import Path
import numpy as np

STEP = int(np.load(Path(__file__).with_suffix(".npz"))["step"])
"""
CALL = "from toy.caller import twice; print(twice(1), len(twice.stats.cache_misses))"


def increment(number):
    return number + 1


@pytest.fixture
def places(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling.config, "CACHE_DIR", "")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    compiling.cache_folder.cache_clear()
    yield tmp_path
    compiling.cache_folder.cache_clear()


def is_compiled_anew():
    fresh = compiling.kernel(increment)
    assert fresh(1) == 2
    return bool(fresh.stats.cache_misses)


@pytest.mark.slow
def test_one_of_several_processes_compiles_and_a_change_to_a_callee_or_its_tables_is_seen(tmp_path):
    def outputs(processes):
        command = [sys.executable, "-B", "-c", CALL]
        variables = os.environ | {
            "PYTHONPATH": f"{ROOT}:{tmp_path}",
            "NUMBA_CACHE_DIR": str(tmp_path),
        }
        started = [
            subprocess.Popen(command, env=variables, stdout=subprocess.PIPE)
            for _ in range(processes)
        ]
        return sorted(each.communicate()[0].decode().strip() for each in started)

    (toy := tmp_path / "toy").mkdir()
    files = {"__init__": "", "constants": "STEP = 1", "callee": CALLEE, "caller": CALLER}
    for name, code in files.items():
        (toy / f"{name}.py").write_text(code)
    assert outputs(3) == ["3 0", "3 0", "3 1"]
    (toy / "constants.py").write_text("STEP = 5")
    assert outputs(1) == ["11 1"]
    assert sorted(path.stem for path in toy.iterdir()) == sorted(files)

    (toy / "constants.py").write_text(CONSTANTS_FROM_TABLES)
    np.savez(toy / "constants.npz", step=2)
    assert outputs(1) == ["5 1"]
    np.savez(toy / "constants.npz", step=3)
    assert outputs(1) == ["7 1"]


def test_damaged_code_is_compiled_again(places):
    assert [is_compiled_anew(), is_compiled_anew()] == [True, False]
    (stored,) = (places / "home/.cache").glob("*/*increment-*")
    stored.write_bytes(stored.read_bytes()[:-100])
    assert [is_compiled_anew(), is_compiled_anew()] == [True, False]


def test_without_a_home_the_temporary_folder_serves(places):
    (places / "home").touch()
    assert [is_compiled_anew(), is_compiled_anew()] == [True, False]
    assert compiling.cache_folder().parent == places / "tmp"


@pytest.mark.parametrize("is_link", [False, True])
def test_a_folder_that_others_could_write_is_not_used(places, is_link):
    (places / "home").touch()
    (places / "tmp").mkdir()
    folder = places / "tmp" / f"tokenmill-kernels-{os.getuid()}"
    if is_link:
        folder.symlink_to(places / "tmp")
    else:
        folder.mkdir()
        folder.chmod(0o777)
    assert [is_compiled_anew(), is_compiled_anew()] == [True, True]
    assert list((places / "tmp").rglob("*increment*")) == []
