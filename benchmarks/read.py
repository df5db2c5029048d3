"""One epoch from local shards with a warm page cache, against litdata and a bare gather."""

import statistics
import sys
from functools import partial

import torch

from benchmarks.measure import table
from benchmarks.readers import bare_gather, litdata, ours, shards, speed_of


def main(rounds=5):
    torch.set_num_threads(1)  # as under torchrun; a thread pool only slows copies this small
    folder = shards()
    readers = {
        "bare gather": partial(bare_gather, folder),
        "tokenmill": partial(ours, folder),
        "tokenmill, with `position_ids`": partial(ours, folder, position_ids=True),
        "litdata, 0 workers": partial(litdata, folder, 0),
        "litdata, 2 workers": partial(litdata, folder, 2),
    }
    for reader in readers.values():
        speed_of(reader, steps=1)  # imports are not timed
    speed_of(readers["bare gather"])  # warms the page cache
    runs = {name: [] for name in readers}
    for _ in range(rounds):
        for name, reader in readers.items():
            runs[name].append(speed_of(reader).million_tokens_a_second)
    speeds = {name: statistics.median(found) for name, found in runs.items()}
    best = max(speed for name, speed in speeds.items() if name.startswith("litdata"))
    table(
        ["Local, one epoch, with labels", "Million tokens/s", "Against litdata's best"],
        [[name, f"{speed:.0f}", f"{speed / best:.2f}x"] for name, speed in speeds.items()],
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
