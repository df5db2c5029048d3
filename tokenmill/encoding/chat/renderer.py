"""Render conversations, giving content and tool calls the form that the template understands."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from tokenmill.encoding.chat import probes
from tokenmill.encoding.chat.errors import ChatError
from tokenmill.encoding.chat.messages import REPLY, Message, Tools
from tokenmill.encoding.chat.sandbox import compile_template, render


class _CallForm(NamedTuple):
    no_content: Message  # how to say that a reply only calls tools
    takes_objects: bool  # as arguments
    takes_strings: bool


class Renderer:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self._template = compile_template(source)
        self._variables = {**variables, "documents": None}
        self._takes_parts: dict[str, bool] = {}
        exchange = probes.conversation("user", REPLY)
        self._needs_parts = False
        if not probes.shows(self._tried(exchange), exchange):
            as_parts = [_with_parts(message) for message in exchange]
            self._needs_parts = probes.shows(self._tried(as_parts), exchange)

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """With `prompt`, the text ends in what a model is given to make it reply."""
        return self._render([self._adapted(message) for message in messages], tools, prompt)

    def _render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        return render(self._template, self._variables | given)

    def _tried(self, messages: list[Message]) -> str:
        for opening in ([], probes.SYSTEM):
            try:
                return self._render([*opening, *messages])
            except ChatError:
                continue
        return ""

    def _adapted(self, message: Message) -> Message:
        if "tool_calls" in message:
            message = _with_calls(message, self._call_form)
        if self._needs_parts:
            return _with_parts(message)
        if isinstance(message.get("content"), list):
            if self._understands_parts(message["role"]):
                return _with_parts(message)
            return message | {"content": "".join(message["content"])}
        return message

    def _understands_parts(self, role: str) -> bool:
        if role not in self._takes_parts:
            plain = [self._adapted(message) for message in probes.around(role)]
            parts = [_with_parts(m) if m["role"] == role else m for m in plain]
            self._takes_parts[role] = self._tried(parts) == self._tried(plain) != ""
        return self._takes_parts[role]

    @cached_property
    def _call_form(self) -> _CallForm:
        question, call = probes.conversation("user", probes.CALL)
        absences: list[Message] = [{}, {"content": ""}, {"content": None}]
        for absence in absences:
            objects, strings = (
                self._tried([question, _with_calls(call, _CallForm(absence, form, not form))])
                for form in (True, False)
            )
            if probes.ARGUMENT in objects:
                # Many templates would put a string in quotes a second time.
                return _CallForm(absence, True, strings == objects)
            if probes.ARGUMENT in strings:
                return _CallForm(absence, False, True)
        return _CallForm({"content": ""}, True, False)


def _with_parts(message: Message) -> Message:
    content = message.get("content") or ""
    texts = [content] if isinstance(content, str) else content
    return message | {"content": [{"type": "text", "text": text} for text in texts]}


def _with_calls(message: Message, form: _CallForm) -> Message:
    calls = [
        call | {"function": _with_arguments(call["function"], form)}
        for call in message["tool_calls"]
    ]
    only_null = form.no_content == {"content": None} and not message.get("content")
    absence = form.no_content if only_null or "content" not in message else {}
    return message | absence | {"tool_calls": calls}


def _with_arguments(function: dict[str, Any], form: _CallForm) -> dict[str, Any]:
    arguments = function["arguments"]
    if isinstance(arguments, str):
        return function if form.takes_strings else function | {"arguments": json.loads(arguments)}
    if form.takes_objects:
        return function
    return function | {"arguments": json.dumps(arguments, ensure_ascii=False)}
