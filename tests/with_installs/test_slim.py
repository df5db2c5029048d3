"""The install for training machines, as docs/training.md gives it."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.datasets import build_from_ids

ROOT = Path(__file__).parents[2]
PROGRAM = """
import sys
from importlib.util import find_spec
from tokenmill import TokenLoader, open_dataset

print([name for name in ("apache_beam", "datasets", "pyarrow", "tokenizers") if find_spec(name)])
print(open_dataset(sys.argv[1])[1].tolist())
loader = TokenLoader(sys.argv[1], 2, shuffle=False)
loader.seek(1)
loader.load_state_dict(loader.state_dict())
print([batch["labels"].tolist() for batch in loader.as_dataset()])
"""


def borrow(name, extras, site, done):
    """Link an installed package and what it needs, since torch is too large to fetch again."""
    if (name, extras) in done:
        return
    done.add((name, extras))
    installed = distribution(name)
    for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(installed.locate_file(top))
    for need in map(Requirement, installed.requires or []):
        if not need.marker or any(need.marker.evaluate({"extra": e}) for e in ("", *extras)):
            borrow(need.name, frozenset(need.extras), site, done)


def test_the_documented_slim_install_trains_without_the_pipelines_packages(tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "tokenmill", source / "tokenmill")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    section = (ROOT / "docs/training.md").read_text().partition("## Slim install")[2]
    commands = re.findall(r"^pip (install [^#\n]*)", section.split("```")[1], re.MULTILINE)
    assert len(commands) == 2
    for command in commands:
        uv = [sys.executable, "-m", "uv", "pip", *command.split(), "--quiet", "--python", python]
        subprocess.run(uv, cwd=source, check=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    borrow("torch", frozenset(), site, set())

    data = build_from_ids(tmp_path / "data", [[1, 2, 3], [4, 5, 6]])
    printed = subprocess.check_output([python, "-I", "-c", PROGRAM, data], text=True)
    assert printed.splitlines() == ["[]", "[4, 5, 6]", "[[[3, 4]], [[5, 6]]]"]
