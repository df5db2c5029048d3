"""Examples as text for a terminal, with the trained tokens marked."""

from collections.abc import Callable, Sequence
from itertools import groupby
from os.path import commonprefix
from typing import Any

from tokenmill.wording import counted, excerpt, printable

Decode = Callable[[Sequence[int]], str]

_SHOWN_CHARACTERS = 300  # of each run of trained or untrained tokens
_SHOWN_RUNS = 24
_MOST_TOKENS = 1 << 17
_COLOURS, _BRACKETS = ("\x1b[30;42m", "\x1b[0m"), ("⟦", "⟧")


def legend(colour: bool) -> str:
    return "Tokens that are trained on are marked {}like this{}.".format(*_marks(colour))


def example_text(
    ids: Sequence[int],
    mask: Sequence[bool] | None,
    columns: dict[str, Any],
    decode: Decode,
    colour: bool,
) -> str:
    trained = "" if mask is None else f", {sum(mask):,} trained"
    parts = [f"({counted(len(ids), 'token')}{trained})"]
    if ids:
        parts.append(_marked(ids[:_MOST_TOKENS], mask, decode, colour))
    parts += [printable(f"{name}={excerpt(value)}") for name, value in columns.items()]
    return " ".join(parts)


def ids_as_text(ids: Sequence[int]) -> str:
    """For a dataset that has no tokenizer."""
    return "".join(f"{id_} " for id_ in ids)


def _marked(ids: Sequence[int], mask: Sequence[bool] | None, decode: Decode, colour: bool) -> str:
    shown: list[str] = []
    whole, token, character = decode(ids), 0, 0
    for is_trained, run in groupby(mask[: len(ids)] if mask else [False] * len(ids)):
        if len(shown) == _SHOWN_RUNS:
            return "".join(shown) + " ..."
        token += len(list(run))
        # A run decoded alone would lose its leading space, so the text is cut where it ends.
        end = max(character, len(commonprefix([whole, decode(ids[:token])])))  # noqa: RUF071
        text, character = _shortened(whole[character:end]), end
        shown.append(text.join(_marks(colour)) if is_trained else text)
    return "".join(shown)


def _shortened(text: str) -> str:
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS * 2 // 3]} ... {text[-_SHOWN_CHARACTERS // 3 :]}"
    text = printable(text).replace("\n", "\\n")
    return text.replace(_BRACKETS[0], "\\u27e6").replace(_BRACKETS[1], "\\u27e7")


def _marks(colour: bool) -> tuple[str, str]:
    return _COLOURS if colour else _BRACKETS
