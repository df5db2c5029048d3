"""Build datasets from others, and read all that a document has."""

import numpy as np

from tests.support.datasets import SMALL_TOKENIZER, build, write_jsonl
from tests.support.texts import sentences
from tokenmill import open_dataset


def derive(output, *sources, tokenizer=None, **settings):
    """A source is a parent's folder, or a dict of a source's keys."""
    listed = [each if isinstance(each, dict) else {"from": each} for each in sources]
    return build(output, *listed, tokenizer=tokenizer, **settings)


def web_rows(count, seed=0):
    return [
        {"text": text, "score": n % 5, "lang": ["en", "de", "fr"][n % 3]}
        for n, text in enumerate(sentences(count, seed, words=4))
    ]


def web(folder, name="web", count=30, seed=0, tokenizer=SMALL_TOKENIZER, **settings):
    path = write_jsonl(folder / f"{name}.jsonl", web_rows(count, seed))
    settings = {"metadata": ["score", "lang"], **settings}
    return build(folder / name, {"path": path, "name": name}, tokenizer=tokenizer, **settings)


def everything(folder):
    """Each document's raw file and row, ids, mask, kept columns and metadata."""
    dataset = open_dataset(folder)
    return [
        (
            dataset.origin(n)["file"],
            dataset.origin(n)["row"],
            dataset[n].tolist(),
            dataset.mask(n).tolist(),
            _plain(dataset.columns(n)),
            dataset.metadata(n),
        )
        for n in range(len(dataset))
    ]


def rows_of(folder):
    return [row for _, row, *_ in everything(folder)]


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | np.ndarray):
        return list(map(_plain, value))
    return "NaN" if value != value else value
