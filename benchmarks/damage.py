"""Shorten and damage articles to a random degree, so that filters both keep and drop them."""

import re


def _first_lines(text, random):
    lines = text.split("\n")
    return "\n".join(lines[: random.randint(1, len(lines))])


def _first_characters(text, random):
    return text[: int(len(text) * random.uniform(0.02, 0.4)) + 1]


def _repeated_lines(text, random):
    lines = text.split("\n")
    return "\n".join(lines + random.choices(lines, k=random.randint(1, len(lines) // 3 + 1)))


def _repeated_phrase(text, random):
    phrase, share = " " + text[: len(text) // 60 + 5].replace("\n", " "), random.random()
    return re.sub("\n", lambda _: phrase + "\n" if random.random() < share else "\n", text)


def _wrapped(text, random):
    width = len(text) // random.randint(20, 120) + 4
    return re.sub(rf"(.{{{width}}}[^\s]{{0,12}}) ?", "\\1\n", text)


def _with_figures(text, random):
    most = random.randint(1, 10)

    def figures(_):
        return "".join(f" {random.randint(1, 9999)}" for _ in range(random.randint(0, most))) + "\n"

    return re.sub("\n", figures, text)


def _with_marks(text, random):
    mark, share = random.choice([" #", "...", " |", " *"]), random.uniform(0, 0.25)
    return re.sub("[ ,、，]", lambda at: mark + " " if random.random() < share else at[0], text)  # noqa: RUF001


def _unpunctuated(text, random):
    share = random.uniform(0.6, 1.1)
    return re.sub(r"(?m)[^\w\n]+$", lambda at: "" if random.random() < share else at[0], text)


def _bulleted(text, random):
    share = random.uniform(0.7, 1.1)
    return re.sub("(?m)^", lambda _: "- " if random.random() < share else "", text)


_KINDS = (
    *(_first_lines, _first_characters, _repeated_lines, _repeated_phrase, _wrapped),
    *(_with_figures, _with_marks, _unpunctuated, _bulleted),
)


def variants(text, random, rounds):
    """Give the text itself, and so many variants of each kind."""
    return [text, *(damage(text, random) for _ in range(rounds) for damage in _KINDS)]
