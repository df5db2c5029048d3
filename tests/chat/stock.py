"""The real templates that trl ships, and conversations to try them on."""

import re
from importlib.util import find_spec
from pathlib import Path

BOS, EOS = "<s>", "</s>"
# What models write as part of a reply is an added token in their tokenizers, but not a special one.
PLAIN = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<\uff5ctool▁call▁end\uff5c>",
]
_CONTROL = re.compile(
    r"<[|\uff5c][\w▁\"]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|\[/?(?:INST|ARGS|[A-Z]+_[A-Z_]+)\]"
    r"|</?assistant>|\u3008\|EOS\|\u3009"
)


def templates():
    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    return {path.stem: path for path in sorted(folder.glob("*.jinja"))}


def control_tokens():
    found = {t for path in templates().values() for t in _CONTROL.findall(path.read_text())}
    return [BOS, EOS, *sorted(found - {*PLAIN})]


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": c} for at, c in enumerate(contents)]


def call(number, city):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(number, content):
    origin = {"name": "weather", "tool_call_id": f"call{number:05}"}
    return {"role": "tool", "content": content} | origin


_CITY = {"type": "string", "description": "Where to look"}
_SCHEMA = {"type": "object", "properties": {"city": _CITY}, "required": ["city"]}
_WEATHER = {"name": "weather", "description": "Report the sky", "parameters": _SCHEMA}
TOOLS = [{"type": "function", "function": _WEATHER}]

_PLAIN_TURNS = turns(
    "Say: red fox", "Say: red fox", " Größe, 東京?\n", "12 km²\n\nor so.", "Thanks!", "Any time 🙂"
)
_THOUGHTS = turns("Is 7 prime?", "Yes, it is.", "And 9?", "No, not that.")
_THOUGHTS[1]["reasoning_content"] = "Nothing divides it."
_THOUGHTS[3]["reasoning_content"] = "Three threes."

# By name: the messages and the tools.
CONVERSATIONS = {
    "one turn": (turns("Is 7 prime?", "Yes, it is."), None),
    "turns": (_PLAIN_TURNS, None),
    "system": ([{"role": "system", "content": "Keep it short."}, *_PLAIN_TURNS[2:]], None),
    "reasoning": (_THOUGHTS, None),
    "tools": (
        [
            {"role": "user", "content": "Rain in Oslo?"},
            {"role": "assistant", "content": "", "tool_calls": [call(1, "Bergen")]},
            result(1, "Drizzle all day\n"),
            {"role": "assistant", "content": "Take a coat."},
            *_PLAIN_TURNS[4:],
        ],
        TOOLS,
    ),
}
