"""The whole `tokenmill tokenize` command: against its peers, on other shapes, and at ten times.

It also draws the chart of docs/performance.md.

Usage: python -m benchmarks.write [ROUNDS [ROUNDS_AT_TEN_TIMES]]
"""

import sys
from concurrent.futures import ProcessPoolExecutor

import zstandard

from benchmarks.chart import bar_chart
from benchmarks.corpus import corpus
from benchmarks.measure import GPT2, ROOT, WORK, in_turn, python, table, tokenize, tokenizer_file
from benchmarks.shapes import shaped, texts

OUTPUT = WORK / "output"
CORPUS_MEGABYTES = 577
BARE, OURS, WITH_DEDUP = "bare loop", "tokenmill", "tokenmill, with dedup and shuffle"
LITDATA, DATASETS, DATATROVE = "litdata optimize", "datasets.map", "datatrove"
SHAPES = {
    "one_file": "tokenmill, one file",
    "small_files": "tokenmill, 20,000 files",
    "parquet": "tokenmill, Parquet",
}


def peer(module, *arguments):
    return python(f"benchmarks.{module}", *arguments, tokenizer_file(), OUTPUT)


def own_commands(inputs):
    return {
        BARE: peer("peers", "bare", inputs),
        OURS: tokenize(inputs, OUTPUT),
        WITH_DEDUP: tokenize(inputs, OUTPUT, "--dedup", "--shuffle"),
    }


def datatroves_rate():
    """It gets every tenth document, since all of them would take it ten minutes."""
    (part := WORK / "tenth").mkdir(exist_ok=True)
    size = 0
    for name, text in texts():
        lines = b"".join(text.splitlines(keepends=True)[::10])
        (part / f"{name}.jsonl.zst").write_bytes(zstandard.compress(lines))
        size += len(lines)
    command = [ROOT / ".venv-datatrove/bin/python", *peer("peer_datatrove", part)[1:]]
    return size / 1e6 / in_turn({DATATROVE: command}, OUTPUT, 1)[DATATROVE].seconds


def on_the_corpus(rounds=5):
    commands = own_commands(corpus())
    commands |= {name: tokenize(shaped(shape), OUTPUT) for shape, name in SHAPES.items()}
    commands["tokenmill, tokenizer by hub id"] = tokenize(corpus(), OUTPUT, tokenizer=GPT2)
    commands[LITDATA] = peer("peers", "litdata", corpus())
    commands[DATASETS] = peer("peers", "datasets", corpus())
    costs = in_turn(commands, OUTPUT, rounds)
    show("580 MB", costs)
    rates = {name: CORPUS_MEGABYTES / cost.seconds for name, cost in costs.items()}
    with ProcessPoolExecutor(1) as process:  # A child's peak memory starts from its parent's.
        rates[DATATROVE] = process.submit(datatroves_rate).result()
    print(f"datatrove: {rates[DATATROVE]:.2f} MB/s, against {rates[OURS]:.1f} for tokenmill\n")
    title = "MB of JSON Lines a second: whole command, 2 workers, GPT-2"
    chart = bar_chart(title, rates, lambda name: name.startswith(OURS))
    (ROOT / "docs/performance.svg").write_text(chart)


def at_ten_times(rounds=3):
    show("5.8 GB", in_turn(own_commands(shaped("tenfold")), OUTPUT, rounds))


def show(size, costs):
    rows = [
        [name, f"{seconds:.1f}", f"{seconds / costs[BARE].seconds:.2f}x", f"{megabytes:.0f} MB"]
        for name, (seconds, megabytes, _) in costs.items()
    ]
    table([f"{size}, 2 workers", "Seconds", "Against the bare loop", "Largest process"], rows)


if __name__ == "__main__":
    on_the_corpus(*map(int, sys.argv[1:2]))
    at_ten_times(*map(int, sys.argv[2:]))
