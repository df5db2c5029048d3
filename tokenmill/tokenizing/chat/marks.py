"""Marks that show where a template puts each message.

They are digits, which pass unchanged through JSON, trimming and changes of case.
"""

import re
from dataclasses import dataclass, field

from tokenmill.tokenizing.chat.messages import (
    REASONING_KEYS,
    REPLY,
    THINK_END,
    Message,
    has_reasoning,
)

STEM = "9071532864013758"  # its first digit occurs once, so two of them cannot overlap
_START, _END, _PASSAGE, _REASONING = "0145"
_MARK = re.compile(rf"{STEM}([0145])(\d{{7}})")
# Templates test whether a text starts and ends with a tag, so marks go inside those.
_OPENING_TAG = re.compile(r"\s*(?:<\w+>\s*)?")
_CLOSING_TAG = re.compile(r"</\w+>")
_UP_TO_WORDS = re.compile(r"(?:\s*+(?:<[^<>\s]+>|\[/?[A-Z_ ]+\]))*+\s*+(?=\S)")


@dataclass(slots=True)
class Places:
    """Positions in a rendered conversation."""

    ends: dict[int, int]  # by message: where its content ends, but for `tail` of it
    context: list[int]  # every start and end of a message that is not a reply, in order
    # These two are by reply: where each passage of its content starts, and its reasoning.
    passages: dict[int, list[int]] = field(default_factory=dict)
    reasoning: dict[int, list[int]] = field(default_factory=dict)
    is_verbatim: bool = False  # whether all is known to be there, without those marks

    def lost(self, reply: Message, index: int, start: int, end: int) -> str | None:
        """Name what the template leaves out of a reply that it writes from `start` to `end`."""
        if self.is_verbatim:
            return None
        if has_reasoning(reply) and not _count(self.reasoning.get(index), start, end):
            return "the reasoning"
        passages = [passage for part in _parts(reply) for passage in part.split(THINK_END)]
        marked = list(filter(_UP_TO_WORDS.match, passages))
        if _count(self.passages.get(index), start, end) >= len(marked):
            return None
        if len(passages) > len(_parts(reply)):
            return "the reasoning"
        return "the text beside the tool calls" if "tool_calls" in reply else "some of the text"


def _count(positions: list[int] | None, start: int, end: int) -> int:
    return len([at for at in positions or () if start <= at <= end])


def marked(messages: list[Message]) -> list[Message]:
    return [_marked(message, index) for index, message in enumerate(messages)]


def unmarked(text: str, messages: list[Message]) -> tuple[str, Places]:
    pieces = _MARK.split(text)
    places, position = Places({}, []), 0
    for at in range(0, len(pieces) - 1, 3):
        position += len(pieces[at])
        kind, index = pieces[at + 1], int(pieces[at + 2])
        if kind == _END:
            places.ends[index] = position
        elif kind != _START:
            starts = places.passages if kind == _PASSAGE else places.reasoning
            starts.setdefault(index, []).append(position)
        if messages[index]["role"] != REPLY:
            places.context.append(position)
    return "".join(pieces[::3]), places


def without_marks(text: str) -> str:
    return _MARK.sub("", text)


def tail(message: Message) -> str:
    """What follows the end mark in a message's content."""
    text = _parts(message)[-1]
    body = text.rstrip()
    if body.endswith(">") and message["role"] != REPLY:
        tag = body.rfind("<")
        if tag >= 0 and _CLOSING_TAG.fullmatch(body, tag):
            body = body[:tag].rstrip()
    return text[len(body) :]


def takes_mark(message: Message) -> bool:
    """A mark would turn a reply without an answer into one that has an answer."""
    if message["role"] != REPLY:
        return True
    text = _parts(message)[-1].rstrip()
    return bool(text) and not text.endswith(THINK_END)


def _parts(message: Message) -> list[str]:
    content: str | list[str] = message.get("content", "")
    return [content] if isinstance(content, str) else content


def _marked(message: Message, index: int) -> Message:
    number, parts, changed = f"{index:07}", list(_parts(message)), dict(message)
    if message["role"] == REPLY:
        # Templates cut a reply at the end of its reasoning, so each passage gets a mark.
        mark = STEM + _PASSAGE + number
        parts = [THINK_END.join([_opened(p, mark) for p in x.split(THINK_END)]) for x in parts]
        for key in message.keys() & REASONING_KEYS:
            if thought := message[key].lstrip():
                changed[key] = _inserted(message[key], -len(thought), STEM + _REASONING + number)
    if takes_mark(message):
        parts[-1] = _inserted(parts[-1], len(parts[-1]) - len(tail(message)), STEM + _END + number)
    if message["role"] != REPLY:
        opening = _OPENING_TAG.match(parts[0])
        parts[0] = _inserted(parts[0], opening.end() if opening else 0, STEM + _START + number)
    if "content" in message:
        changed["content"] = parts[0] if isinstance(message["content"], str) else parts
    return changed


def _opened(passage: str, mark: str) -> str:
    lead = _UP_TO_WORDS.match(passage)
    return _inserted(passage, lead.end(), mark) if lead else passage


def _inserted(text: str, at: int, mark: str) -> str:
    return text[:at] + mark + text[at:]
