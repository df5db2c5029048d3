"""The part of a job that more cores cannot shorten, and the speed-up that it allows."""

import json
import shutil
import statistics
import subprocess
import sys
from math import ceil

from benchmarks.corpus import corpus
from benchmarks.measure import WORK, cost_of, python, table, tokenizer_file
from benchmarks.shapes import shaped

CORES = 64
_COUNTED = """
import os, sys
from tokenmill.cli.main import main
main(sys.argv[1:])
times = os.times()
print(times.user + times.system, times.children_user + times.children_system)
"""


def measure(inputs, folder):
    """A job that only appends one row does all but the parallel work: start-up, plan and index."""
    folder.mkdir()
    sources = [{"path": str(inputs)}, {"path": "row.jsonl"}]
    keys = {"tokenizer": tokenizer_file(), "output": "out", "datasets": {".": {"sources": sources}}}
    (recipe := folder / "recipe.yaml").write_text(json.dumps(keys))
    arguments = ["run", str(recipe), "--workers", "2"]

    def cpu_seconds():
        (folder / "row.jsonl").write_text('{"text": "a"}')
        done = subprocess.run([sys.executable, "-c", _COUNTED, *arguments], capture_output=True)
        return map(float, done.stdout.split())

    def append_seconds():
        (folder / "row.jsonl").write_text('{"text": "a"}')
        return cost_of(python("tokenmill", *arguments)).seconds

    (driver, workers), (idle_driver, idle_workers) = cpu_seconds(), cpu_seconds()
    fixed = statistics.median(append_seconds() for _ in range(5))
    batches = len(list(folder.glob("out/.tokenmill/receipts/*"))) - 1
    shutil.rmtree(folder)
    return fixed, max(driver - idle_driver, 0), workers - idle_workers, batches


def main():
    rows = []
    shutil.rmtree(WORK / "serial", ignore_errors=True)
    for size, inputs in {"580 MB": corpus(), "5.8 GB": shaped("tenfold")}.items():
        fixed, driver, parallel, batches = measure(inputs, WORK / "serial")
        serial, alone = fixed + driver, fixed + driver + parallel
        by_amdahl = alone / (serial + parallel / CORES)
        by_batches = alone / (serial + parallel / batches * ceil(batches / CORES))
        seconds = (f"{fixed:.2f} s", f"{driver:.2f} s", f"{parallel:.1f} s")
        rows.append(
            [size, *seconds, f"{serial / alone:.1%}", f"{by_amdahl:.1f}x", f"{by_batches:.1f}x"]
        )
    header = ["Input", "Start-up, plan, index", "Driver meanwhile", "Workers", "Serial share"]
    table([*header, f"Bound on {CORES} cores", "In whole batches"], rows)


if __name__ == "__main__":
    main()
