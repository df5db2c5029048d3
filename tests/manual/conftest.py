from contextlib import nullcontext

import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_beam(monkeypatch):
    """Have `run` and the commands call a job's steps in this process, which is far quicker."""
    from tests.jobs.schedulers import InProcess

    for module in ("tokenmill.runners.launch", "tokenmill.pipelines.run"):
        monkeypatch.setattr(f"{module}.start_engine", lambda *_: nullcontext(InProcess()))
