"""C4's rules in plain Python. `c4.py` gives the same."""

import re
from typing import NamedTuple

from tokenmill.curation.kernels.splitting_plain import sentences
from tokenmill.curation.kernels.unicode import DIGIT, is_a

DROPS = ("lorem_ipsum", "curly_bracket", "too_few_sentences", "empty")
CHANGES = (
    *("long_word_lines", "citations", "unpunctuated_lines"),
    *("short_lines", "javascript_lines", "policy_lines"),
)
ENDINGS = ".?!\"'"
LOREM_IPSUM, JAVASCRIPT = "lorem ipsum", "javascript"
POLICIES = (
    *("terms of use", "privacy policy", "cookie policy"),
    *("uses cookies", "use of cookies", "use cookies"),
)
WORDED_CITATIONS = ("[edit]", "[citation needed]")


class Rules(NamedTuple):
    min_sentences: int
    min_words_per_line: int
    max_word_length: int
    citations: bool
    terminal_punctuation: bool
    lorem_ipsum: bool
    javascript: bool
    curly_bracket: bool
    policy: bool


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
    return (left, changes) if (left := "\n".join(kept).strip()) else "empty"


def without_citations(text: str) -> str:
    def unless_citation(found: re.Match[str]) -> str:
        is_citation = found[0] in WORDED_CITATIONS or all(is_a(each, DIGIT) for each in found[1])
        return "" if is_citation else found[0]

    return re.sub(r"\[([^][]*)]", unless_citation, text)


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
