"""The README's examples. Those of installing and of the trainer run in their own environments."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.curation.whole_crawl import prose
from tests.support.crawls import crawl_records, write_crawl
from tests.support.datasets import GPT2, documents, write_jsonl
from tests.support.manual import ROOT, example, run_python, run_shell
from tests.support.texts import own_ids, sentences


def with_gpt2(texts):
    return [[*own_ids(text, GPT2), 50256] for text in texts]


def test_ci_runs_the_first_commands():
    commands = example("README.md", "make demo").splitlines()
    steps = (ROOT / ".ci/run").read_text().splitlines()
    assert [line for line in commands if line.partition("#")[0].strip() not in steps] == []


@pytest.mark.slow
def test_pretraining():
    texts = sentences(1200)
    write_jsonl(Path("raw/part-0.jsonl.zst"), [{"text": text} for text in texts])
    assert "1,200" in run_shell(example("README.md", "tokenmill inspect")).stdout
    assert documents("data/web") == with_gpt2(texts)
    ran = run_python(
        example("README.md", "for batch in loader"),
        model=lambda input_ids, labels: SimpleNamespace(loss=labels.shape),
    )
    assert (ran.loss, ran.state["step"]) == ((8, 2048), 1)


@pytest.mark.slow
def test_a_cleaned_crawl():
    short = "The miller went to the river and he did not come back for a week."
    pages = [prose(0), short, prose(0) + " The end.", prose(1) + " Write to anna@mill.org today."]
    write_crawl(Path("crawl/a.warc.gz"), crawl_records(pages))
    Path("crawl.yaml").write_text(example("README.md", "near_dedup"))
    listed = run_shell(example("README.md", "tokenmill dropped")).stdout
    kept = [prose(0), prose(1) + " Write to email@example.com today."]
    assert documents("data/crawl") == with_gpt2(kept)
    assert re.findall(r"row (\d+)", listed) == ["9", "3"]  # Each page has three records.
