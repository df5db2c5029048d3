import shutil

import pytest

from tests.support.manual import ROOT
from tests.with_installs.environments import uv

_IGNORED = [".git", "shared", *(ROOT / ".gitignore").read_text().replace("/\n", "\n").split()]


@pytest.fixture
def source(tmp_path):
    """What a clone would hold, with any changes that are not committed yet."""
    ignore = shutil.ignore_patterns(*(pattern.rpartition("/")[2] for pattern in _IGNORED))
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignore)


@pytest.fixture
def wheel(source, tmp_path):
    """Built from the sdist, which lies beside it."""
    uv("build", "--out-dir", tmp_path / "dist", source)
    (path,) = tmp_path.glob("dist/*.whl")
    return path
