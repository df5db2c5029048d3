"""Cleaning steps in a recipe, and the spool that lets them run once before dedup."""

import json
import re
from collections import Counter

import pytest

from tests.corpus.support import stored, tiny, work_files, write_files  # noqa: F401
from tests.jobs.test_stored_work import kill_at
from tests.support.datasets import (
    SMALL_TOKENIZER,
    build,
    cli,
    contents,
    documents,
    ledger,
    run_without_beam,
)
from tests.support.texts import stored as ids_of
from tokenmill import Recipe, TokenmillError

STEPS = """
import os

def lower(batch):
    with open(os.environ["CALLS"], "a") as calls:
        calls.write(f"{batch.key}\\n")
    return batch.with_column("text", [text.lower() for text in batch.values("text")])

def polite(batch):
    return batch.filter([text != "rude" for text in batch.values("text")], "rude")

def careless(batch):
    batch.filter([])
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "steps.py").write_text(STEPS)
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.chdir(tmp_path)
    texts = [[f"Text {n % 50}" for n in range(60)], ["TEXT 3", "RUDE", "Held", "Last"]]
    write_files(tmp_path / "in", [[{"text": text} for text in file] for file in texts])
    return tmp_path


@pytest.mark.slow
def test_a_sources_steps_run_before_its_datasets_and_before_dedup(folder):
    write_files(folder / "test", [[{"text": "held"}]])
    own = {"sources": [{"path": "in", "clean": [{"function": "steps.py:lower"}]}]}
    own |= {"clean": [{"function": "steps.py:polite"}], "dedup": True, "exclude": "test"}
    datasets = {"web": own, "test": {"sources": [{"path": "test"}]}}
    keys = {"tokenizer": str(SMALL_TOKENIZER), "output": "out", "datasets": datasets}
    (folder / "recipe.yaml").write_text(json.dumps(keys))

    done = cli("run", "recipe.yaml", "--workers", 2)
    assert done.returncode == 0, done.stderr
    assert documents("out/web") == ids_of([*(f"text {n}" for n in range(50)), "last"])
    assert ledger("out/web")["dropped"] == {"duplicate": 11, "excluded": 1, "rude": 1}
    assert set(Counter((folder / "calls").read_text().splitlines()).values()) == {1}
    assert not work_files("out/web")


LOWER = [{"function": "steps.py:lower"}]


@pytest.mark.parametrize(("own", "other"), [(LOWER, LOWER), (LOWER, []), ([], LOWER)])
def test_cleaning_hides_no_test_example_from_exclude(folder, own, other):
    write_files(folder / "test", [[{"text": "Held"}]])
    write_files(folder / "web", [[{"text": "Held" if own else "held"}, {"text": "kept"}]])
    datasets = {
        "web": {"sources": [{"path": "web"}], "clean": own, "exclude": "test"},
        "test": {"sources": [{"path": "test"}], "clean": other},
    }
    run_without_beam(Recipe(tokenizer=SMALL_TOKENIZER, output="out", datasets=datasets))
    assert documents("out/web") == ids_of(["kept"])


def test_an_excluded_split_is_drawn_after_cleaning(folder):
    source = {"sources": [{"path": "in"}], "clean": LOWER}
    datasets = {
        "all": source | {"split_into": {"train": 0.5, "val": 0.5}},
        "rest": source | {"exclude": "all/val"},
    }
    run_without_beam(Recipe(tokenizer=SMALL_TOKENIZER, output="out", datasets=datasets))
    assert documents("out/rest") == documents("out/all/train")


def test_raising_max_bad_rows_reaches_spooled_batches(folder):
    write_files(folder / "ids", [[{"ids": [1, 2]}, {"ids": [10**6]}]])
    source, settings = {"path": "ids", "input_ids": "ids"}, {"clean": [lambda batch: batch]}
    with pytest.raises(TokenmillError, match="max_bad_rows"):
        build(folder / "out", source, dedup=True, **settings)
    assert documents(build(folder / "out", source, dedup=True, max_bad_rows=1, **settings)) == [
        [1, 2]
    ]


@pytest.mark.parametrize("stage", ["drops-", r"\.tokenmill/receipts/.*-2\.json", "inputs-"])
def test_a_resumed_job_cleans_no_batch_again(tiny, folder, monkeypatch, stage):
    def job(output):
        clean = [{"function": "steps.py:lower"}]
        return build(folder / output, "in", clean=clean, dedup=True, chunk_tokens=64)

    kill_at(monkeypatch, stage, lambda: job("out"))
    calls = (folder / "calls").read_text()
    job("out")
    assert (folder / "calls").read_text() == calls
    assert contents(folder / "out") == contents(job("fresh"))
    assert [row for *_, row, _, _ in stored(folder / "out")] == [*range(50), 1, 2, 3]


def test_a_changed_step_needs_overwrite_and_a_careless_one_is_named(folder):
    build(folder / "out", "in")
    with pytest.raises(TokenmillError, match="changed since: the rules of source 1"):
        build(folder / "out", "in", clean=[{"function": "steps.py:polite"}])
    with pytest.raises(TokenmillError, match=r"000\.jsonl: careless raised ArrowInvalid.* line 13"):
        build(folder / "other", "in", clean=[{"function": "steps.py:careless"}])
    with pytest.raises(TokenmillError, match=r"gave None\. It must return the batch"):
        build(folder / "other", "in", clean=[lambda batch: None])


@pytest.mark.parametrize(
    ("clean", "message"),
    [
        (["functoin"], "clean[0]: there is no step 'functoin'. Did you mean 'function'?"),
        (["function"], "clean[0].function: Object missing required field `call`"),
        ([{"function": "a.py:b", "other": 1}], "must be one step"),
        ("function", "Expected `array`"),
    ],
)
def test_wrong_steps_are_refused_with_the_recipe(clean, message):
    with pytest.raises(TokenmillError, match=re.escape(message)):
        Recipe(datasets={"web": {"sources": [{"path": "in"}], "clean": clean}})
