"""Select from a tokenized dataset, and merge two, against tokenizing the same documents again.

Usage: python -m benchmarks.derive [TIMES [FILES]]

The input is the corpus, or its first FILES files, TIMES times over. The default is 10.
"""

import json
import os
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import zstandard

from benchmarks.corpus import corpus
from benchmarks.measure import WORK, cost_of, python, table, tokenizer_file

FOLDER = WORK / "derive"
HALVES = ("first", "second")
BETTER_HALF = {"score": {"min": 2}}


def write_scored(files):
    """Scores take turns, so that no run of documents can be skipped unread."""
    (FOLDER / "scored").mkdir(parents=True)
    for path in sorted(corpus().iterdir())[:files]:
        lines = zstandard.decompress(path.read_bytes()).splitlines()
        scored = b"".join(b'{"score": %d, %s\n' % (n % 4, line[1:]) for n, line in enumerate(lines))
        (FOLDER / "scored" / path.name).write_bytes(zstandard.compress(scored))


def raw_halves(times):
    """Link the files `times` times over, and deal them into two folders."""
    halves = [FOLDER / f"raw-{times}" / half for half in HALVES]
    for half in halves:
        half.mkdir(parents=True)
    for number, path in enumerate(sorted((FOLDER / "scored").iterdir()) * times):
        os.link(path, halves[number % 2] / f"{number:04}-{path.name}")
    return [{"name": half.name, "path": str(half)} for half in halves]


def build(name, sources, is_kept=False):
    is_raw = "path" in sources[0]
    dataset = {"sources": sources} | ({"metadata": ["score"]} if is_raw else {})
    recipe = {"output": "data", "datasets": {name: dataset}}
    recipe |= {"tokenizer": tokenizer_file()} if is_raw else {}
    (path := FOLDER / "recipe.yaml").write_text(json.dumps(recipe))
    os.sync()
    cost = cost_of(python("tokenmill", "run", path, "--workers", 2))
    index = json.loads((FOLDER / "data" / name / "index.json").read_text())
    if not is_kept:
        shutil.rmtree(FOLDER / "data" / name)
    return cost, index["tokenmill"]["ledger"]["tokens"]


def seconds_to_write(size):
    """No job can be faster than the disk takes its result."""
    block, started = os.urandom(16 << 20), time.perf_counter()
    with open(FOLDER / "plain", "wb") as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - started
    os.unlink(FOLDER / "plain")
    return seconds


def measure(times):
    raw = raw_halves(times)
    tokenized = build("all", raw, is_kept=True)
    filtered = build("half", [source | {"where": BETTER_HALF} for source in raw])
    selected = build("half", [{"from": "data/all", "where": BETTER_HALF}])
    for name in HALVES:
        build(name, [{"from": "data/all", "from_sources": name}], is_kept=True)
    merged = build("merged", [{"from": f"data/{name}"} for name in HALVES])
    shutil.rmtree(FOLDER / "data")
    jobs = {"Select half by where": (filtered, selected), "Merge two": (tokenized, merged)}
    for name, ((slow, expected), (fast, tokens)) in jobs.items():
        assert tokens == expected
        yield [
            f"{name}, {times} x the corpus",
            f"{tokens / 1e6:,.0f} million",
            f"{slow.seconds:.1f} s",
            f"{fast.seconds:.1f} s",
            f"{slow.seconds / fast.seconds:.1f} x",
            f"{fast.megabytes:.0f} MB",
            f"{seconds_to_write(2 * tokens):.1f} s",
        ]


def main(times=10, files=None):
    shutil.rmtree(FOLDER, ignore_errors=True)
    corpus()
    with ProcessPoolExecutor(1) as process:  # A child's peak memory starts from its parent's.
        process.submit(write_scored, files).result()
    rows = [row for each in sorted({1, times}) for row in measure(each)]
    shutil.rmtree(FOLDER)
    header = ["Job", "Tokens stored", "From raw files", "With from", "Speed-up", "Largest process"]
    table([*header, "Only writing as many bytes"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
