"""Text to tokenize, and the library's own answer for it."""

import random
from functools import cache
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download

from tests.support.datasets import SMALL_TOKENIZER, build, documents

PROSE = (SMALL_TOKENIZER / "text.txt").read_text().strip().split("\n\n")
AWKWARD = [
    "  leading and trailing  ",
    "tabs\tand\r\nline ends\n\n\n",
    "Ünïcödé, 日本語のテキスト, русский, العربية, 🙂👍🏽 and e\u0301",
    "int main(void) {\n\treturn 0x1F + 1234567;\n}\n",
    "don't, WE'LL, it\u2019s \x00 nul \u2028 separator \ufeff mark",
    "x" * 300,
]


def sentences(count, seed=0, words=12):
    """Each is unique, and starts with its number."""
    rng, vocabulary = random.Random(seed), " ".join(PROSE).split()
    return [f"{seed}-{n} " + " ".join(rng.choices(vocabulary, k=words)) for n in range(count)]


@cache
def _library(name):
    path = Path(name, "tokenizer.json")
    loaded = tokenizers.Tokenizer.from_file(
        str(path) if path.exists() else hf_hub_download(name, "tokenizer.json")
    )
    return loaded.compile() if hasattr(loaded, "compile") else loaded


def own_ids(text, name=SMALL_TOKENIZER, delimiters=False):
    return _library(name).encode(text, add_special_tokens=delimiters).ids


def decoded(ids, name=SMALL_TOKENIZER):
    return _library(name).decode(list(map(int, ids)), skip_special_tokens=False)


def stored(texts):
    """What a dataset of these texts holds, with the small tokenizer."""
    return [[*own_ids(text), 0] for text in texts]


def texts_of(folder, *sources, **settings):
    """Build a dataset without EOS, and decode it."""
    return [decoded(ids) for ids in documents(build(folder, *sources, eos=False, **settings))]
