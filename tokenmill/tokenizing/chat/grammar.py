"""What a template writes before a reply and after it, learned from probe conversations."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import accumulate, takewhile

from tokenmill.tokenizing.chat import probes
from tokenmill.tokenizing.chat.controls import any_of
from tokenmill.tokenizing.chat.errors import ChatError
from tokenmill.tokenizing.chat.messages import REPLY, Tools
from tokenmill.tokenizing.chat.renderer import Renderer

Kinds = tuple[str, ...]  # of the messages of a probe

_PREFILL = re.compile(r"[\s<\[]")


@dataclass(frozen=True)
class Closers:
    """What ends a reply that another message follows, and what ends the final one."""

    inner: str
    final: str
    ending: str = ""  # what a final reply lacks of the end that it would have before a message

    def options(self, is_final: bool) -> list[str]:
        """Longest first. A reply that another message follows needs a closer, if one exists."""
        return self._both if self.final or is_final else [self.inner]

    @cached_property
    def _both(self) -> list[str]:
        return sorted({self.inner, self.final}, key=lambda closer: (-len(closer), closer))


class Grammar:
    def __init__(self, renderer: Renderer, controls: Collection[str], added: Collection[str]):
        self._renderer = renderer
        self._headers: dict[Kinds, list[str]] = {}
        self._word = re.compile(rf"{any_of({*controls, *added})}|<[^<>\s]+>|\w+|.", re.DOTALL)
        # Some tokenizers do not flag the tokens that separate turns as special.
        self.controls = {*controls, *self._turn_tokens(added)}
        self.is_stop = cache(self._ends_in_control)

    def headers(self, before: Kinds, tools: Tools) -> list[str]:
        """Each text, longest first, that can lie between the last of such messages and a reply."""
        if tools and "user" not in before:
            return self._learn_headers(before, tools)  # the tools may be listed in between
        if before not in self._headers:
            self._headers[before] = self._learn_headers(before, None)
        return self._headers[before]

    @cached_property
    def header_tokens(self) -> tuple[str, ...]:
        """The control tokens that only a header starts with, never a reply."""
        words = self._words(self.headers(("user",), None)[-1])
        ending = self._words(self.closers.inner) + self._words(self.closers.final)
        return tuple(word for word in words if word in self.controls and word not in ending)

    @cached_property
    def closers(self) -> Closers:
        inner = self._between(("user", REPLY, "user", REPLY), 1)
        final = self._between(("user", REPLY), 1)
        shared = self._shared(inner, final)
        if ends := self._control_ends(shared):
            if final[len(shared) :].strip():
                # A few templates end every text with a further turn, or with the header of one.
                kept = takewhile(lambda end: not shared.endswith(self._openers, 0, end), ends[1:])
                ends = [ends[0], *kept]
            return Closers(shared[: ends[-1]].lstrip(), shared[: ends[-1]].lstrip())
        closed = [self._closed(shared, text) for text in (inner, final)]
        ending = closed[0][len(shared.rstrip() or shared) :]
        return Closers(closed[0].strip() or shared, closed[1].strip() or shared, ending)

    @cached_property
    def call_closers(self) -> Closers:
        """They are empty if the template writes no token that ends a call."""
        final = self._between(("user", probes.CALL), 1).removesuffix(self.trailer)
        try:
            inner = self._between(("user", probes.CALL, "tool", REPLY), 1)
        except ChatError:
            inner = final
        usual, shared = self.closers, self._shared(inner, final)
        if usual.inner.strip() and usual.inner in inner:
            return usual
        opener = self._closed(shared, inner)[len(shared) :]
        if opener and not usual.final:
            return Closers(opener.strip(), "", opener)
        last = self._words(shared.rstrip())[-1:]
        if last and last[0] in self.controls:
            return Closers(last[0], last[0])
        return Closers("", "", usual.inner if usual.final else usual.ending)

    @cached_property
    def trailer(self) -> str:
        """A turn, or the start of one, with which the template ends every text."""
        final = self._between(("user", REPLY), 1)
        closer = self.closers.final
        rest = final.partition(closer)[2] if closer else ""
        return rest if rest.strip() else ""

    def _ends_in_control(self, text: str) -> bool:
        return text.endswith(tuple(self.controls))

    @cached_property
    def _openers(self) -> tuple[str, ...]:
        """The control tokens with which a conversation starts, and which thus close nothing."""
        words = filter(str.strip, self._words(self._between(("user", REPLY), -1)))
        return tuple(takewhile(self.controls.__contains__, words))

    def _learn_headers(self, before: Kinds, tools: Tools) -> list[str]:
        at = len(before) - 1
        final = self._between((*before, REPLY), at, tools)
        written = [final]
        for rest in ((REPLY, "user", REPLY), (probes.THOUGHT,)):
            with suppress(ChatError):
                written.append(self._between((*before, *rest), at, tools))
        prompt, idle = self._endings(before, tools)
        if idle.startswith(prompt):
            return self._headers_without_prompt(written, prompt)
        # A model writes all that follows the prompt. Where a reply does not continue the prompt,
        # all before the reply's own text is header.
        headers = {text.rstrip(" ") for text in written if not text.startswith(prompt)}
        least = len(reduce(self._shared, written, prompt))
        if any(text.startswith(prompt) for text in written):
            headers.add(prompt)
        if least > len(self._shared(prompt, idle)) and _PREFILL.match(prompt, least):
            # The prompt may begin the reply, as with `<think>`. That much is never a target.
            ends = accumulate(map(len, self._words(prompt)))
            headers |= {prompt[:end] for end in ends if end >= least}
        return sorted({h.lstrip() for h in headers}, key=lambda header: (-len(header), header))

    def _headers_without_prompt(self, written: list[str], ending: str) -> list[str]:
        """What all kinds of reply begin with, as far as the prompt after a question reaches.

        A template that ends every text in a prompt may begin a reply with that `ending`, too.
        """
        header = reduce(self._shared, written)
        prompt, idle = self._endings(("user",), None)
        cue = prompt[len(self._shared(prompt, idle)) :]
        if cue.strip() and cue in header:
            return [header[: header.rindex(cue) + len(cue)].lstrip()]
        if self.trailer and self._ends_in_control(prompted := self._shared(header, ending)):
            return [ending.lstrip(), prompted.lstrip()]
        return [header.rstrip(" ").lstrip()]

    def _endings(self, kinds: Kinds, tools: Tools) -> tuple[str, str]:
        """What follows the last message with the generation prompt, and without it."""
        try:
            last = len(kinds) - 1
            return self._between(kinds, last, tools, True), self._between(kinds, last, tools)
        except ChatError:
            return "", ""

    def _between(self, kinds: Kinds, index: int, tools: Tools = None, prompt: bool = False) -> str:
        """The text from a probe message's content to the next one's, or to the end."""
        messages = probes.conversation(*kinds)
        text = self._renderer.probe(messages, tools, prompt)
        contents = [message.get("content", probes.ARGUMENT) for message in messages]
        for content in contents[max(index, 0) : index + 2]:
            if content not in text:
                raise ChatError("the chat template does not write every message of a conversation")
        if index >= 0:
            text = text.partition(contents[index])[2]
        for content in [*contents[index + 1 : index + 2], probes.REASONING]:
            text = text.partition(content)[0]
        return text

    def _turn_tokens(self, added: Collection[str]) -> list[str]:
        kinds = ("user", REPLY, "user", REPLY)
        try:
            opening, closing = (self._words(self._between(kinds, at)) for at in (0, 1))
        except ChatError:
            return []
        tags = {token for token in added if token.startswith(("<", "["))}
        # Later tokens of the opening, like `<think>`, are ones that a reply may hold.
        return [word for word in opening if word in tags][:1] + [w for w in closing if w in tags]

    def _words(self, text: str) -> list[str]:
        return self._word.findall(text)

    def _shared(self, first: str, second: str) -> str:
        """The longest common start that cuts no word or token."""
        size = 0
        for one, other in zip(self._words(first), self._words(second), strict=False):
            if one != other:
                break
            size += len(one)
        return first[:size]

    def _control_ends(self, text: str) -> list[int]:
        return [word.end() for word in self._word.finditer(text) if word[0] in self.controls]

    def _closed(self, start: str, text: str) -> str:
        """A start of the text, with the control token that comes next, if one does."""
        rest = text[len(start) :].lstrip()
        word = self._word.match(rest)
        if word and word[0] in self.controls:
            return text[: len(text) - len(rest) + word.end()]
        return start
