import shutil

import pytest

from tests.support.manual import ROOT
from tests.with_installs.environments import uv

_IGNORED = [".git", "shared", *(ROOT / ".gitignore").read_text().replace("/\n", "\n").split()]


@pytest.fixture(autouse=True)
def with_bytecode(monkeypatch):
    """uv compiles nothing, so each command would otherwise compile all of Beam again."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


def _clone(folder):
    """Copy what a clone would hold, with any changes that are not committed yet."""
    ignore = shutil.ignore_patterns(*(pattern.rpartition("/")[2] for pattern in _IGNORED))
    return shutil.copytree(ROOT, folder / "source", ignore=ignore)


@pytest.fixture
def source(tmp_path):
    return _clone(tmp_path)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """It is built from the sdist, which lies beside it. Its source is gone."""
    source = _clone(folder := tmp_path_factory.mktemp("built"))
    uv("build", "--out-dir", folder / "dist", source)
    shutil.rmtree(source)
    (path,) = folder.glob("dist/*.whl")
    return path
