"""Stored preferences and prompts must open, replay and be rebuilt the same for ever."""

import json
from itertools import islice

import pytest

from tests.finetuning.support import plain
from tests.golden.make_kinds import FOLDER, SOURCES, build_kind, loader_of
from tokenmill.cli.main import main

each_kind = pytest.mark.parametrize("name", SOURCES)


@each_kind
def test_a_stored_dataset_is_intact_and_its_state_replays(name):
    assert main(["verify", str(FOLDER / name / "train")]) == 0
    golden, loader = json.loads((FOLDER / f"{name}.json").read_text()), loader_of(FOLDER / name)
    loader.load_state_dict(golden["state"])
    assert plain(list(islice(loader, len(golden["next"])))) == golden["next"]


@each_kind
def test_its_recipe_still_gives_the_same_chunks(tmp_path, name):
    def chunks(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/chunk-*")}

    settings = {"split_by": "example"} if name == "preferences" else {}  # as the release split them
    assert chunks(build_kind(tmp_path, name, **settings)) == chunks(FOLDER / name) != {}
