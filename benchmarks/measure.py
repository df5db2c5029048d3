"""Time whole commands in turn, and print tables."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
WORK = ROOT / "benchmarks" / ".work"
GPT2 = "openai-community/gpt2"


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the peak resident memory of the largest process
    was_refused: bool = False


# An install holds bytecode, as the peers' do. A checkout may not, which would slow every start.
compileall.compile_dir(ROOT / "tokenmill", quiet=1)


def python(module, *arguments):
    return [sys.executable, "-m", module, *map(str, arguments)]


@cache
def tokenizer_file():
    """A local copy, so that no command's time includes the network. The others name its EOS."""
    from huggingface_hub import hf_hub_download

    names = ["config.json", "tokenizer_config.json", "tokenizer.json"]
    return [hf_hub_download(GPT2, name) for name in names][-1]


def tokenize(inputs, output, *options, tokenizer=None):
    return python(
        "tokenmill",
        "tokenize",
        inputs,
        "--tokenizer",
        tokenizer or tokenizer_file(),
        "--output",
        output,
        "--workers",
        2,
    ) + list(map(str, options))


def cost_of(command, may_refuse=False):
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        said = log.read()
        is_refusal = "error: " in said and "Traceback" not in said and "worker process" not in said
        if process.returncode and not (may_refuse and is_refusal):
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{said[-3000:]}")
    return Cost(seconds, usage.ru_maxrss * 1024 / 1e6, bool(process.returncode))


def in_turn(commands, output, rounds):
    """Each command's median time and highest peak. Taking turns spreads a busy machine's noise."""
    costs = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            shutil.rmtree(output, ignore_errors=True)
            os.sync()
            costs[name].append(cost_of(command))
    shutil.rmtree(output, ignore_errors=True)
    return {
        name: Cost(statistics.median(c.seconds for c in runs), max(c.megabytes for c in runs))
        for name, runs in costs.items()
    }


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), end="\n\n", flush=True)
