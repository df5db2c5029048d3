"""FineWeb's four filters in datatrove, in an environment of its own.

Usage: python -m benchmarks.peer_filters < texts.json > results.json
"""

import json
import sys
import time

from datatrove.data import Document
from datatrove.pipeline import filters

CHAIN = {
    "gopher_repetition": filters.GopherRepetitionFilter(),
    "gopher_quality": filters.GopherQualityFilter(),
    "c4": filters.C4QualityFilter(filter_no_terminal_punct=False),
    "fineweb": filters.FineWebQualityFilter(),
}


def outcome(text):
    """A document goes through the whole chain at once, so datatrove can reuse its words."""
    document = Document(text, "")
    for name, step in CHAIN.items():
        if step.filter(document) is not True:
            return name, None
    return None, document.text


if __name__ == "__main__":
    texts = json.load(sys.stdin)
    outcome("This loads spaCy before the clock starts.")
    started = time.process_time()
    outcomes = list(map(outcome, texts))
    json.dump({"seconds": time.process_time() - started, "outcomes": outcomes}, sys.stdout)
