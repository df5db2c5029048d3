"""The second release's examples replay, and its commands accept them unless they were corrected."""

import json
import shutil

import pytest

from tests.golden import make_examples as golden
from tests.golden.make_examples import FOLDER, UNCHANGED, go_on
from tests.support.datasets import contents

EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def replayed(output, name):
    loader = golden.loader_of(output, name)
    loader.load_state_dict(EXPECTED[name]["state"])
    return golden.next_batches(loader)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_state_replays(name):
    assert replayed(FOLDER, name) == EXPECTED[name]["next"]


@pytest.mark.parametrize("name", UNCHANGED)
def test_what_no_correction_changes_is_accepted_and_its_state_still_replays(name, tmp_path):
    shutil.copytree(FOLDER / name, tmp_path / name)
    assert (go_on(name, tmp_path), go_on(name, tmp_path)) == ([[name]], [])
    assert replayed(tmp_path, name) == EXPECTED[name]["next"]
    go_on(name, tmp_path / "fresh")
    assert contents(tmp_path / name) == contents(tmp_path / "fresh" / name)
