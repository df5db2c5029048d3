"""FineWeb-2's three filters in datatrove, in an environment of its own.

Usage: python -m benchmarks.peer_fineweb2 CONFIGS < texts.json > results.json

The input maps each label, such as deu_Latn, to a list of texts.
"""

import json
import sys
import time
from pathlib import Path

import yaml
from datatrove.data import Document
from datatrove.pipeline import filters


def chain_for(label, config):
    """FineWeb-2's published script has these settings."""
    repetition = filters.GopherRepetitionFilter(
        language=label,
        **dict.fromkeys(["dup_para_frac", "dup_para_char_frac", "dup_line_char_frac"], 0),
        **{key: config[key] for key in ("dup_line_frac", "top_n_grams", "dup_n_grams")},
    )
    lines = filters.FineWebQualityFilter(
        language=label,
        short_line_thr=1,
        char_duplicates_ratio=0.1,
        **{key: config[key] for key in ("line_punct_thr", "new_line_ratio")},
    )
    keys = ("min_avg_word_length", "max_avg_word_length", "max_non_alpha_words_ratio")
    quality = filters.GopherQualityFilter(
        language=label, stop_words=config["stopwords"], **{key: config[key] for key in keys}
    )
    return [repetition, lines, quality]


def reason(chain, text):
    """Give datatrove's name for the first rule that the text breaks, or else None."""
    document = Document(text, "")
    verdicts = (step.filter(document) for step in chain)
    return next((verdict[1] for verdict in verdicts if verdict is not True), None)


def judged(label, texts, configs):
    chain = chain_for(label, yaml.safe_load(Path(configs, f"{label}.yml").read_text()))
    reason(chain, texts[0][:200].replace("\n", " "))  # This loads the splitter off the clock.
    started = time.process_time()
    reasons = [reason(chain, text) for text in texts]
    return {"seconds": time.process_time() - started, "reasons": reasons}


if __name__ == "__main__":
    given = json.load(sys.stdin)
    json.dump(
        {label: judged(label, each, sys.argv[1]) for label, each in given.items()}, sys.stdout
    )
