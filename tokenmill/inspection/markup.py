"""HTML in which every string is escaped, unless it is `Html` already."""

import html
from collections.abc import Iterable
from itertools import groupby


class Html(str):
    """Markup that this package made."""


Content = str | Iterable["Content"]


def tag(name: str, /, *content: Content, **attributes: object) -> Html:
    """In an attribute's name, `_` stands for `-`, and is dropped from the end."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
    )
    return Html(f"<{name}{listed}>{joined(content)}</{name}>")


def joined(content: Content) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(
            "".join(_escaped("".join(run), is_seen) for is_seen, run in groupby(content, _is_seen))
        )
    return Html("".join(map(joined, content)))


def _is_seen(character: str) -> bool:
    return character.isprintable() or character in "\n\t"


def _escaped(text: str, is_seen: bool) -> str:
    """Control and direction marks are spelled out, or they could hide or reorder the text."""
    return html.escape(text) if is_seen else f'<span class="control">{ascii(text)[1:-1]}</span>'
