"""The second release's examples replay, and its commands accept them unless they were corrected."""

import json
import shutil

import pytest

from tests.golden import make_examples as golden
from tests.golden.make_examples import FOLDER, UNCHANGED, go_on
from tests.support.datasets import contents
from tokenmill import TokenmillError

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


@pytest.mark.parametrize(
    ("name", "correction"),
    [
        ("empty-replies", "replies that are empty"),
        ("control-tokens", "control tokens that a recipe itself writes"),
        ("split-preferences", "split by their prompt"),
    ],
)
def test_what_a_correction_changes_stays_until_it_is_overwritten(name, correction, tmp_path):
    shutil.copytree(FOLDER / name, tmp_path / name)
    with pytest.raises(TokenmillError, match=f"(?s){correction}.*--overwrite"):
        go_on(name, tmp_path)
    assert contents(tmp_path / name) == contents(FOLDER / name)
    assert replayed(tmp_path, name) == EXPECTED[name]["next"]
    go_on(name, tmp_path, overwrite=True)
    go_on(name, tmp_path / "fresh")
    assert contents(tmp_path / name) == contents(tmp_path / "fresh" / name)


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_same_command_removes_the_text_of_a_dropped_row(tmp_path, monkeypatch, is_killed):
    def holders():
        files = (path for path in tmp_path.rglob("*") if path.is_file())
        return [path for path in files if golden.PRIVATE.encode() in path.read_bytes()]

    shutil.copytree(FOLDER / "functions", tmp_path / "functions")
    assert len(holders()) == 2
    if is_killed:  # just after the dataset is whole again
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
            patch.setattr("tokenmill.writer.commit._clear_workspace", lambda *_: 1 / 0)
            go_on("functions", tmp_path)
    go_on("functions", tmp_path)
    assert holders() == []
