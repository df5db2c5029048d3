"""The manual's first examples run as they are written, and its links lead somewhere."""

import re
import shlex
from types import SimpleNamespace

import pytest

from tests.support.datasets import cli, documents, write_jsonl
from tests.support.manual import ROOT, code_blocks
from tests.support.texts import sentences
from tokenmill import open_dataset

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    rows = [{"title": "T", "content": text, "text": text} for text in sentences(1200)]
    write_jsonl(tmp_path / "raw/part-0.jsonl.zst", rows)
    write_jsonl(tmp_path / "qa.jsonl", [{"question": "Why?", "answer": "Because."}])
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns}])
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_readme(folder):
    for line in code_blocks("README.md", "sh")[1].splitlines():
        assert cli(*shlex.split(line)[1:]).returncode == 0
    names = {"model": lambda input_ids, labels: SimpleNamespace(loss=labels.shape)}
    exec(code_blocks("README.md", "python")[0], names)
    assert (names["loss"], names["state"]["step"]) == ((8, 2048), 1)


def test_the_recipes_page(folder):
    (folder / "recipe.yaml").write_text(code_blocks("docs/recipes.md", "yaml")[0])
    assert cli("run", "recipe.yaml").returncode == 0
    assert sum(len(open_dataset(f"data/web/{split}")) for split in ("train", "val")) == 1200
    exec(code_blocks("docs/recipes.md", "python")[0], {})
    assert len(documents("cleaned/web")) == 1200


def test_the_fine_tuning_page(folder):
    (folder / "recipe.yaml").write_text("".join(code_blocks("docs/finetuning.md", "yaml")))
    assert cli("run", "recipe.yaml").returncode == 0
    assert len(documents("data/sft")) == 2
    assert (folder / "data/nemo/sft.npy").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
        ]
