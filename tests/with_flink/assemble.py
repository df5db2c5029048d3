"""Make a Flink home from Flink's two Python packages, which cannot be installed beside Beam."""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

VERSION = "1.20.5"


def assemble(home):
    with TemporaryDirectory() as name:
        folder = Path(name)
        packages = [f"apache-flink=={VERSION}", f"apache-flink-libraries=={VERSION}"]
        download = ["download", "--quiet", "--no-deps", "--dest", name, *packages]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        shutil.unpack_archive(next(folder.glob("*.whl")), folder, "zip")
        shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder, filter="data")
        shutil.rmtree(home, ignore_errors=True)
        for part in ("bin", "conf"):
            shutil.copytree(folder / "pyflink" / part, home / part)
        for part in ("bin", "lib"):
            shutil.copytree(next(folder.glob(f"*/deps/{part}")), home / part, dirs_exist_ok=True)
    for script in home.glob("bin/*.sh"):
        script.chmod(0o755)
    (home / "plugins").mkdir()


if __name__ == "__main__":
    assemble(Path(sys.argv[1]))
