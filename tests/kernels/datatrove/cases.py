"""The texts and the limits on which datatrove's decisions were recorded."""

import hashlib
import json
from pathlib import Path
from random import Random

import yaml

from benchmarks.damage import variants

FOLDER = Path(__file__).parent
ARTICLES = yaml.safe_load((FOLDER / "articles.yaml").read_text(encoding="utf-8"))


def config_of(label, **changes):
    """Stand in for one of FineWeb-2's files, with its keys and with limits of the usual size."""
    return {
        "language_score": 0.7,
        "dup_line_frac": 0.2,
        "top_n_grams": [[2, 0.22], [3, 0.2], [4, 0.17]],
        "dup_n_grams": [[5, 0.19], [6, 0.17], [7, 0.16], [8, 0.14], [9, 0.13], [10, 0.12]],
        "line_punct_thr": 0 if label == "tha_Thai" else 0.15,
        "new_line_ratio": 0.2,
        "min_avg_word_length": 1,
        "max_avg_word_length": 8,
        "max_non_alpha_words_ratio": 0.75,
        "stopwords": ARTICLES[label]["stopwords"],
    } | changes


def write_configs(folder, labels=ARTICLES):
    folder.mkdir(exist_ok=True)
    for label in labels:
        (folder / f"{label}.yml").write_text(yaml.safe_dump(config_of(label)))
    return str(folder)


def texts_in(label, rounds=3):
    return variants(ARTICLES[label]["text"], Random(label), rounds)


def english_texts():
    """Add the faults that only the rules for English look for, or that damage seldom makes."""
    text = ARTICLES["eng_Latn"]["text"]
    lines = text.split("\n")
    additions = [
        "Lorem ipsum dolor sit amet.",
        "The page calls start() { and fails }.",
        "Please enable JavaScript to see the map.",
        "Read our privacy policy before you book.",
        "Home\nNews\nSport\n" + "x" * 1001 + " is a long word.",
        "\n" + "\n\n".join(["More"] * 4),
        " ".join(["the ferry"] * 15),
        "\n".join(f"Stop {name}." for name in "abcdefghijklmnopqrstuvwxyz"),
    ]
    return [
        *texts_in("eng_Latn", rounds=8),
        *(f"{text}\n{addition}" for addition in additions),
        text.upper(),
        "\n\n\n\n\n\n\n".join(lines),
        "\n".join(f"{line[:-1]}..." for line in lines),
        " ".join(word[:2] for word in text.split()),
        " ".join(word.strip(",.") * 4 for word in text.split()),
    ]


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def cases_digest():
    return digest([english_texts(), [[config_of(each), texts_in(each)] for each in ARTICLES]])
