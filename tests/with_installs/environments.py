"""Empty environments, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path


def uv(*arguments, **options):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True, **options)


class Environment:
    def __init__(self, folder, python=sys.executable):
        subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
        self.python, self.tokenmill = folder / "bin/python", folder / "bin/tokenmill"
        (self.site,) = folder.glob("lib/python3.??/site-packages")

    def install(self, *arguments, **options):
        uv("pip", "install", "--python", self.python, *arguments, **options)

    def check(self):
        uv("pip", "check", "--python", self.python)

    def versions(self):
        return installed_in(self.python.parents[1])


def installed_in(folder):
    names = (path.stem.partition("-") for path in folder.glob("lib/*/site-packages/*.dist-info"))
    return {name.lower(): version for name, _, version in names}


def shell(command, folder, cwd=None, active=None):
    """Run a line as a user would, with uv's tools in `folder`, and return all that it prints."""
    path = [
        *([active.python.parent] if active else []),
        folder / "bin",
        Path(sys.executable).parent,
    ]
    settings = {
        "PATH": os.pathsep.join(map(str, [*path, os.environ["PATH"]])),
        "UV_TOOL_DIR": str(folder / "tools"),
        "UV_TOOL_BIN_DIR": str(folder / "bin"),
        "UV_PYTHON": sys.executable,
    }
    done = subprocess.run(
        command, shell=True, cwd=cwd or folder, env=os.environ | settings, capture_output=True
    )
    printed = (done.stdout + done.stderr).decode()
    assert done.returncode == 0, printed
    return printed
