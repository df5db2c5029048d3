from pathlib import Path

from tests.support.datasets import (
    GPT2,
    SMALL_TOKENIZER,
    documents,
    ledger,
    run_without_beam,
    write_jsonl,
)
from tests.support.manual import example, replaced
from tests.support.texts import decoded
from tokenmill import Recipe


def test_the_recipe_does_what_the_page_says():
    for name, texts in {
        "held-out.jsonl": ["secret"],
        "books.jsonl": ["book", "book"],
        "crawl/a.jsonl.zst": ["book", "page", "secret", "page"],
    }.items():
        write_jsonl(Path(name), [{"text": text} for text in texts])
    recipe = example("docs/duplicates.md", "held-out.jsonl")
    Path("recipe.yaml").write_text(replaced(recipe, {GPT2: SMALL_TOKENIZER}))
    run_without_beam(Recipe.load("recipe.yaml"))

    texts = sorted(decoded(ids[:-1]) for ids in documents("data/web"))
    assert texts == ["book", "book", "page"]
    assert ledger("data/web")["dropped"] == {"duplicate": 4, "excluded": 1}
