from pathlib import Path

import pytest

from tests.support.datasets import GPT2, cli, documents, ledger, write_jsonl
from tests.support.manual import example
from tests.support.texts import decoded


@pytest.mark.slow
def test_the_recipe_does_what_the_page_says():
    for name, texts in {
        "held-out.jsonl": ["secret"],
        "books.jsonl": ["book", "book"],
        "crawl/a.jsonl.zst": ["book", "page", "secret", "page"],
    }.items():
        write_jsonl(Path(name), [{"text": text} for text in texts])
    Path("recipe.yaml").write_text(example("docs/duplicates.md", "held-out.jsonl"))
    assert cli("run", "recipe.yaml").returncode == 0

    texts = sorted(decoded(ids[:-1], GPT2) for ids in documents("data/web"))
    assert texts == ["book", "book", "page"]
    assert ledger("data/web")["dropped"] == {"duplicate": 4, "excluded": 1}
