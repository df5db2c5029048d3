"""Record datatrove's decisions in decisions.json, in its own environment, which `make bench` makes.

Usage: .venv-datatrove/bin/python -m tests.kernels.datatrove.record
"""

import json
from importlib import metadata

from datatrove.data import Document
from datatrove.pipeline import filters

from benchmarks.peer_fineweb2 import chain_for, reason
from tests.kernels.datatrove import cases

PACKAGES = ["datatrove", "spacy", "jieba", "sudachipy", "pythainlp", "kiwipiepy"]
FILTERS = {
    "gopher_repetition": filters.GopherRepetitionFilter(),
    "gopher_quality": filters.GopherQualityFilter(),
    "c4": filters.C4QualityFilter(),
    "fineweb": filters.FineWebQualityFilter(),
}


def left_by_c4(text):
    document = Document(text, "")
    return cases.digest(document.text) if FILTERS["c4"].filter(document) is True else None


if __name__ == "__main__":
    found = {"releases": {name: metadata.version(name) for name in PACKAGES}}
    found["cases"] = cases.cases_digest()
    for name, step in FILTERS.items():
        found[name] = [reason([step], text) for text in cases.english_texts()]
    found["left_by_c4"] = list(filter(None, map(left_by_c4, cases.english_texts())))
    for label in cases.ARTICLES:
        chain = chain_for(label, cases.config_of(label))
        found[label] = [reason(chain, text) for text in cases.texts_in(label)]
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in found.items())
    (cases.FOLDER / "decisions.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
