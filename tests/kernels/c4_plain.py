"""C4's rules in plain Python. `kernels/c4.py` gives the same."""

import re

from tokenmill.curation.kernels.c4 import (
    CHANGES,
    DROPS,
    ENDINGS,
    JAVASCRIPT,
    LOREM_IPSUM,
    POLICIES,
    Rules,
    without_citations,
)
from tokenmill.curation.kernels.splitting_plain import words as split
from tokenmill.curation.kernels.traits import OPENS, has
from tokenmill.curation.kernels.unicode import TERMINAL


def cleaned(text: str, rules: Rules) -> str | tuple[str, dict[str, int]]:
    """Give the reason to drop the text, or what is left of it with the counts of its changes."""
    kept, changes = [], dict.fromkeys(CHANGES, 0)
    for written in map(str.strip, text.splitlines()):
        line = without_citations(written) if rules.citations else written
        fault = _fault(line, written.split(), rules)
        if fault in DROPS:
            return fault
        if not fault:
            kept.append(line)
            changes["citations"] += written.count("[") - line.count("[")
        elif written:
            changes[fault] += 1
    if sum(map(sentences, kept)) < rules.min_sentences:
        return "too_few_sentences"
    return (remaining, changes) if (remaining := "\n".join(kept).strip()) else "empty"


def sentences(line: str) -> int:
    """A sentence starts at the first word after a terminal that is more than punctuation."""
    count, has_ended = 1, False
    for word in split(line):
        if len(word) == 1 and has(word, TERMINAL):
            has_ended = True
        elif has_ended and any(has(each, OPENS) for each in word):
            count, has_ended = count + 1, False
    return count


def _fault(line: str, words: list[str], rules: Rules) -> str:
    def says(*phrases: str) -> bool:
        return bool(re.search("|".join(phrases), line, re.IGNORECASE | re.ASCII))

    is_finished = line.endswith(tuple(ENDINGS)) and not line.endswith("...")
    faults = {
        "long_word_lines": any(len(word) > rules.max_word_length for word in words),
        "unpunctuated_lines": rules.terminal_punctuation and not is_finished,
        "short_lines": len(words) < rules.min_words_per_line,
        "lorem_ipsum": rules.lorem_ipsum and says(LOREM_IPSUM),
        "javascript_lines": rules.javascript and says(JAVASCRIPT),
        "curly_bracket": rules.curly_bracket and "{" in line,
        "policy_lines": rules.policy and says(*POLICIES),
    }
    return next((name for name, holds in faults.items() if holds), "")
