"""The install for training machines, as docs/training.md gives it."""

import shlex
import subprocess
import tomllib
from importlib.metadata import distribution

from packaging.requirements import Requirement

from tests.support.datasets import build_from_ids
from tests.support.manual import ROOT, example
from tests.with_installs.environments import Environment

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


def test_the_documented_slim_install_trains_without_the_pipelines_packages(source, tmp_path):
    environment = Environment(tmp_path / "environment")
    needs, own = map(shlex.split, example("docs/training.md", "--no-deps").splitlines())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(needs[2:]) < set(project["dependencies"])
    for pip, install, *arguments in (needs, own):
        assert (pip, install) == ("pip", "install")
        environment.install(*arguments, cwd=source)
    borrow("torch", frozenset(), environment.site, set())

    data = build_from_ids(tmp_path / "data", [[1, 2, 3], [4, 5, 6]])
    printed = subprocess.check_output([environment.python, "-I", "-c", PROGRAM, data], text=True)
    assert printed.splitlines() == ["[]", "[4, 5, 6]", "[[[3, 4]], [[5, 6]]]"]

    for command in ("inspect", "verify"):
        subprocess.run([environment.tokenmill, command, data], check=True)
    job = subprocess.run([environment.tokenmill, "run", "a.yaml"], capture_output=True, text=True)
    assert (job.returncode, "Traceback" in job.stderr) == (2, False)
    assert job.stderr.startswith("error: A job needs apache_beam. Install ")
