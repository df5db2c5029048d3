"""Run each fuzzer for some seconds. A case depends only on its seed, so `--seed N` repeats one.

Usage: python -m tests.fuzz SECONDS [NAME...] [--seed FIRST]
"""

import argparse
import logging
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from itertools import count
from pathlib import Path
from random import Random

os.environ["NUMBA_BOUNDSCHECK"] = "1"  # numba reads this when the fuzzers import it.

from tests.fuzz.fuzzers import FUZZERS

ROOT = tuple(str(Path(__file__).parents[2] / name) for name in ("tokenmill", "tests"))
SECONDS_A_CASE = 5
MOST_BYTES = 3 << 30


class Hang(BaseException):
    pass


def _stop(*_):
    raise Hang


def fuzz(name, seconds, first_seed):
    """Print the first failure at each place, and return how many places there were."""
    places = set()
    with tempfile.TemporaryDirectory() as folder:
        fuzzer = FUZZERS[name](Path(folder))
        end = time.monotonic() + seconds
        for seed in count(first_seed):
            signal.alarm(SECONDS_A_CASE)
            try:
                fuzzer(Random(seed))
            except (Exception, Hang) as error:
                frames = traceback.extract_tb(error.__traceback__)
                ours = [each for each in frames if each.filename.startswith(ROOT)][-2:]
                where = " > ".join(f"{Path(each.filename).name}:{each.lineno}" for each in ours)
                if (place := (type(error), where)) not in places:
                    places.add(place)
                    print(f"{name}, seed {seed}, {where}: {error!r:.200}", flush=True)
            signal.alarm(0)
            if time.monotonic() > end:
                break
    print(f"{name}: {seed - first_seed + 1:,} cases, {len(places)} findings", flush=True)
    return len(places)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("names", nargs="*", help=", ".join(FUZZERS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable()
    signal.signal(signal.SIGALRM, _stop)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    found = [fuzz(name, arguments.seconds, arguments.seed) for name in arguments.names or FUZZERS]
    sys.exit(any(found))


if __name__ == "__main__":
    main()
