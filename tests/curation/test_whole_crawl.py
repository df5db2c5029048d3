"""From a crawl to tokens with every step at once, as `recipes/fineweb.yaml` does it."""

import json
import re
from dataclasses import replace

import pytest

from tests.corpus.support import work_files
from tests.curation.whole_crawl import write_inputs, write_recipe
from tests.support.datasets import SMALL_TOKENIZER, cli, contents, documents, run_without_beam
from tests.support.hub import as_parquet, card, hub  # noqa: F401
from tests.support.manual import ROOT
from tests.support.texts import stored
from tokenmill import Recipe
from tokenmill.curation.html import ExtractHtml
from tokenmill.storage.local import LocalPlace

STAGES = [
    r"spool-",
    r"near/receipts/",
    r"near/(?!receipts|spool|hashes|numbers|drops)",
    r"near/drops-",
    r"\.tokenmill/receipts/",
    r"\.bin$",
    r"dropped-",
    r"web/index\.json",
]


class Killed(BaseException):
    pass


def test_the_shipped_recipe_keeps_the_right_pages(hub, tmp_path):
    kept, _ = write_inputs(tmp_path)
    item = json.loads((tmp_path / "evals.jsonl").read_text())["text"]
    rows = as_parquet([{"question": item, "answer": "42"}])
    readme = card(main={"test": "main/test-*"})
    hub.publish("openai/gsm8k", {"main/test-00000.parquet": rows, "README.md": readme})
    recipe = Recipe.load(ROOT / "recipes/fineweb.yaml")
    places = {"tokenizer": SMALL_TOKENIZER, "storage": hub.options, "folder": tmp_path}
    run_without_beam(replace(recipe, **places))
    assert sorted(documents(tmp_path / "data/fineweb/web")) == sorted(stored(kept))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The recipe, and the bytes of a run that nothing stopped."""
    write_inputs(folder := tmp_path_factory.mktemp("crawl"))
    recipe = Recipe.load(write_recipe(folder / "recipe.yaml", folder))
    run_without_beam(recipe, output=folder / "out")
    return recipe, contents(folder / "out")


@pytest.mark.parametrize("stage", STAGES)
def test_a_kill_in_any_stage_changes_no_byte_and_repeats_no_finished_cleaning(
    whole, tmp_path, monkeypatch, stage
):
    (recipe, expected), write = whole, LocalPlace.write

    def dying(self, path, parts):
        write(self, path, parts)
        if "/web/" in path and re.search(stage, path):
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(LocalPlace, "write", dying)
        run_without_beam(recipe, output=tmp_path / "out")
    if stage in STAGES[2:-1]:
        monkeypatch.setattr(type(ExtractHtml().loaded(".")), "apply", pytest.fail)
    run_without_beam(recipe, output=tmp_path / "out", workers=2)
    assert contents(tmp_path / "out") == expected
    assert not work_files(tmp_path / "out/web")


@pytest.mark.slow
def test_the_command_gives_the_same_bytes_on_two_workers_and_names_each_dropped_page(
    whole, tmp_path
):
    _, fates = write_inputs(tmp_path)
    recipe = write_recipe(tmp_path / "recipe.yaml", tmp_path)
    done = cli("run", recipe, "--output", tmp_path / "2", "--workers", 2)
    assert done.returncode == 0, done.stderr
    assert contents(tmp_path / "2") == whole[1]
    rows = map(json.loads, cli("dropped", tmp_path / "2/web", "--json").stdout.splitlines())
    found = {(r["file"], r["row"]): r["reason"] for r in rows if not r["reason"].startswith("warc")}
    assert {place: re.split("[._]", reason)[0] for place, reason in found.items()} == fates
