"""`exclude` finds the copies that a parent's cleaning has edited, or refuses."""

import pyarrow.compute as pc
import pytest

from tests.derived.support import derive, rows_of
from tests.support.datasets import SMALL_TOKENIZER, build, write_jsonl
from tokenmill import Recipe, TokenmillError, run

COPY, OTHER = {"text": "Write to ann@harbour-mail.org about the test."}, {"text": "Other."}


def shouted(batch):
    return batch.with_column("text", pc.utf8_upper(batch.rows["text"]))


@pytest.fixture
def files(tmp_path):
    rows = {"test": [COPY], "web": [COPY, OTHER]}
    return {name: {"path": write_jsonl(tmp_path / f"{name}.jsonl", rows[name])} for name in rows}


def excluding(folder, parent, test, **datasets):
    datasets |= {"test": test, "rest": {"sources": [{"from": str(parent)}], "exclude": "test"}}
    recipe = Recipe(tokenizer=SMALL_TOKENIZER, datasets=datasets)
    run(recipe, output=folder / "out", workers=1, quiet=True)
    return rows_of(folder / "out/rest")


@pytest.mark.slow
@pytest.mark.parametrize("clean", [["mask_pii"], [shouted]])
def test_the_cleaning_of_a_parent_in_the_recipe_is_applied_to_the_test_set(tmp_path, files, clean):
    web = {"sources": [files["web"]], "clean": clean}
    between = {"sources": [{"from": "web"}]}
    test = {"sources": [files["test"]]}
    assert excluding(tmp_path, "between", test, web=web, between=between) == [2]


@pytest.mark.slow
@pytest.mark.parametrize("clean", [["mask_pii"], [shouted]])
def test_a_parent_from_elsewhere_needs_a_test_set_with_its_cleaning(tmp_path, files, clean):
    parent = derive(tmp_path / "parent", build(tmp_path / "web", files["web"], clean=clean))
    stored = {"from": str(build(tmp_path / "stored", files["test"]))}
    for source in (files["test"], stored):
        with pytest.raises(TokenmillError, match=r"cleaning has edited .* with the same clean"):
            excluding(tmp_path / "a", parent, {"sources": [source]})
    assert excluding(tmp_path / "b", parent, {"sources": [files["test"]], "clean": clean}) == [2]
    assert excluding(tmp_path / "c", parent, {"sources": [{"from": str(parent), "limit": 1}]}) == [
        2
    ]


@pytest.mark.slow
def test_cleaning_that_edited_nothing_is_no_obstacle(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": "A test."}, OTHER])
    parent = build(tmp_path / "web", rows, clean=["mask_pii"])
    assert excluding(tmp_path, parent, {"sources": [{"path": rows, "limit": 1}]}) == [2]
