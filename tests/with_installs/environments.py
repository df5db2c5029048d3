"""Empty environments, away from the checkout."""

import subprocess
import sys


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
        names = (path.stem.partition("-") for path in self.site.glob("*.dist-info"))
        return {name.lower(): version for name, _, version in names}
