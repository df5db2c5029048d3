"""The README's plain install, in an empty environment away from the checkout."""

import os
import shutil
import subprocess
import sys
import venv

from tests.support.datasets import SMALL_TOKENIZER, documents, write_jsonl
from tests.support.manual import ROOT
from tests.support.texts import stored


def test_a_plain_install_runs_the_demo_and_tokenizes_without_torch(tmp_path):
    source, environment, home = tmp_path / "source", tmp_path / "an environment", tmp_path / "home"
    shutil.copytree(ROOT / "tokenmill", source / "tokenmill")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    venv.create(environment, symlinks=True)
    install = ["uv", "pip", "install", "--quiet", "--python", environment / "bin/python", source]
    subprocess.run([sys.executable, "-m", *install], check=True)
    shutil.rmtree(source)
    home.mkdir()

    def tokenmill(*arguments):
        offline = {"HOME": str(home), "HF_HUB_OFFLINE": "1", "LC_ALL": "C", "PYTHONUTF8": "0"}
        command = [environment / "bin/tokenmill", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | offline, capture_output=True, text=True
        )

    assert not list(environment.glob("lib/*/site-packages/torch"))
    assert "step 2: input_ids" in tokenmill("demo").stdout
    write_jsonl(tmp_path / "in.jsonl.zst", [{"text": "Zoë"}])
    tokenmill("tokenize", "in.jsonl.zst", "--tokenizer", SMALL_TOKENIZER, "--output", "out")
    assert documents(tmp_path / "out") == stored(["Zoë"])
    assert tokenmill("inspect", "out").returncode == 0
    assert "pip install boto3" in tokenmill("inspect", "s3://bucket/data").stderr
    assert list(home.iterdir()) == []
