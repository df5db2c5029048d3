"""The first cases of each fuzzer. For more: python -m tests.fuzz SECONDS"""

from random import Random

import pytest

from tests.fuzz.fuzzers import FUZZERS

CASES = {
    "templates": 700,
    "indexes": 70,
    "chunks": 30,
    "states": 50,
    "recipes": 70,
    "reruns": 14,
    "filters": 100,
    "minhash": 50,
    "overlaps": 100,
}


@pytest.mark.parametrize("name", FUZZERS)
def test_damaged_input_gives_our_error_or_the_right_result(tmp_path, name):
    fuzzer = FUZZERS[name](tmp_path)
    for seed in range(CASES[name]):
        try:
            fuzzer(Random(seed))
        except Exception as error:
            error.add_note(f"To repeat: python -m tests.fuzz 0 {name} --seed {seed}")
            raise
