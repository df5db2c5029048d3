"""Not a timing: every stored id against the tokenizer library's own, on the corpus."""

import io
import itertools
import shutil

import numpy as np
import orjson
import tokenizers
import zstandard

from benchmarks.corpus import corpus
from benchmarks.measure import GPT2, WORK, table
from tokenmill import Recipe, run

# Each with the ids that belong before and after a text, and the share of documents to check.
TOKENIZERS = {
    GPT2: ([], [50256], 1),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ([], [2], 40),
    "google-t5/t5-small": ([], [1], 40),
    "FacebookAI/xlm-roberta-base": ([0], [2], 40),
    "google-bert/bert-base-uncased": ([101], [102], 40),
}


def corpus_texts():
    for path in sorted(corpus().iterdir()):
        with zstandard.open(path) as file:
            yield from (orjson.loads(line)["text"] for line in io.BufferedReader(file))


def compare(name, before, after, stride):
    inputs, output = corpus(), WORK / "output"
    if stride > 1:
        inputs = WORK / "sample.jsonl"
        sample = itertools.islice(corpus_texts(), 0, None, stride)
        inputs.write_bytes(b"".join(orjson.dumps({"text": text}) + b"\n" for text in sample))
    shutil.rmtree(output, ignore_errors=True)
    recipe = Recipe(tokenizer=name, output=output, datasets={".": {"sources": [{"path": inputs}]}})
    library = tokenizers.Tokenizer.from_pretrained(name).compile()
    controls = {id_: t.content for id_, t in library.added_tokens.items() if t.special}
    counts = {"equal": 0, "spelled": 0, "wrong": 0}
    texts = itertools.islice(corpus_texts(), 0, None, stride)
    for text, stored in zip(texts, run(recipe, quiet=True)["."], strict=True):
        own = np.from_dlpack(library.encode(text, add_special_tokens=False).ids_dlpack)
        if np.array_equal(stored, np.concatenate([before, own, after])):
            counts["equal"] += 1
        else:
            counts["spelled" if any(token in text for token in controls.values()) else "wrong"] += 1
    shutil.rmtree(output)
    return counts


def main():
    results = {name: compare(name, *settings) for name, settings in TOKENIZERS.items()}
    table(
        ["Tokenizer", "Equal documents", "Differ, and spell a control token", "Differ otherwise"],
        [[name, *(f"{count:,}" for count in counts.values())] for name, counts in results.items()],
    )
    if any(counts["wrong"] for counts in results.values()):
        raise SystemExit("Some ids differ from the tokenizer's own.")


if __name__ == "__main__":
    main()
