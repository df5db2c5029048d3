"""What a template writes before a reply and after it, learned from probe conversations."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from tokenmill.encoding.chat import probes
from tokenmill.encoding.chat.controls import any_of
from tokenmill.encoding.chat.errors import ChatError
from tokenmill.encoding.chat.messages import REPLY, Tools
from tokenmill.encoding.chat.renderer import Renderer


@dataclass(frozen=True)
class Closers:
    """What ends a reply that another message follows, and what ends the final one."""

    inner: str
    final: str

    def options(self, is_final: bool) -> list[str]:
        """Longest first. A reply that another message follows needs a closer, if one exists."""
        options = {self.inner, self.final} if self.final or is_final else {self.inner}
        return sorted(options, key=lambda closer: (-len(closer), closer))


class Grammar:
    def __init__(self, renderer: Renderer, controls: Collection[str], added: Collection[str]):
        self._renderer = renderer
        self._headers: dict[str | None, list[str]] = {}
        self._word = re.compile(rf"{any_of({*controls, *added})}|<[^<>\s]+>|\w+|.", re.DOTALL)
        # Some tokenizers do not flag the tokens that separate turns as special.
        self.controls = {*controls, *self._turn_tokens(added)}

    def headers(self, after: str | None, tools: Tools) -> list[str]:
        """Each text, longest first, that can lie between a message of this role and a reply."""
        if tools and after not in ("user", "tool", REPLY):
            return self._learn_headers(after, tools)  # the tools may be listed in between
        if after not in self._headers:
            self._headers[after] = self._learn_headers(after, None)
        return self._headers[after]

    @cached_property
    def closers(self) -> Closers:
        inner = self._between(("user", REPLY, "user", REPLY), 1)
        final = self._between(("user", REPLY), 1)
        shared = self._shared(inner, final)
        ends = self._control_ends(shared)
        if ends:
            # A few templates end every text with the header of a further reply.
            last_words = self._words(self._between(("user",), 0, prompt=True).rstrip())[-2:]
            always_prompts = self._words(final.rstrip())[-2:] == last_words
            closer = shared[: ends[0 if always_prompts else -1]]
            return Closers(closer.lstrip(), closer.lstrip())
        if shared.strip():
            return Closers(*(self._closed(shared, text).strip() for text in (inner, final)))
        return Closers(*(self._closed(shared, text).strip() or shared for text in (inner, final)))

    @cached_property
    def call_closers(self) -> Closers:
        final = self._between(("user", probes.CALL), 1)
        try:
            inner = self._between(("user", probes.CALL, "tool", REPLY), 1)
        except ChatError:
            inner = final
        if self.closers.inner.strip() and self.closers.inner in inner:
            return self.closers
        shared = self._shared(inner, final)
        if self.closers.final:
            ended = [word for word in self._words(shared) if word in self.controls]
            if ended:
                return Closers(ended[-1], ended[-1])
        elif opener := self._closed(shared, inner)[len(shared) :].strip():
            return Closers(opener, "")
        raise ChatError("the chat template writes no token that ends a tool call")

    def _learn_headers(self, after: str | None, tools: Tools) -> list[str]:
        before = probes.leading_to(after)
        at = len(before) - 1
        final = self._between((*before, REPLY), at, tools)
        written = [final]
        for rest in ((REPLY, "user", REPLY), (probes.THOUGHT,)):
            with suppress(ChatError):
                written.append(self._between((*before, *rest), at, tools))
        prompt = idle = ""
        with suppress(ChatError):
            prompt, idle = (self._between(before, at, tools, prompt=p) for p in (True, False))
        # A model writes all that follows the generation prompt. Where a reply does not continue
        # the prompt, or the template has none, all before the reply's own text is header.
        headers = {
            prompt if prompt != idle and text.startswith(prompt) else text.rstrip(" ")
            for text in written
        }
        least = min(len(self._shared(a, b)) for a in headers for b in headers)
        if prompt != idle and any(prompt.startswith(header) for header in headers):
            # The prompt may begin the reply, as with `<think>`. That much is never a target.
            ends = accumulate(map(len, self._words(prompt)))
            headers |= {prompt[:end] for end in ends if end >= least}
        return sorted({h.lstrip() for h in headers}, key=lambda header: (-len(header), header))

    def _between(
        self, kinds: Sequence[str], index: int, tools: Tools = None, prompt: bool = False
    ) -> str:
        """The text from a probe message's content to the next one's, or to the end."""
        messages = probes.conversation(*kinds)
        try:
            text = self._renderer.render(messages, tools, prompt)
        except ChatError:
            if kinds[:1] != ("user",):
                raise
            try:
                text = self._renderer.render([*probes.SYSTEM, *messages], tools, prompt)
            except ChatError:
                text = self._renderer.render(messages, tools, prompt)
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
        # Later tokens of the opening, like `<think>`, are ones that a reply may hold.
        first = [word for word in opening if word in added][:1]
        return [*first, *(word for word in closing if word in added)]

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
