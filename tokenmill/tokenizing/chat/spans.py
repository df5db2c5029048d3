"""Find each reply, with its end-of-turn token, in a rendered conversation."""

import json
import re
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass

from tokenmill.tokenizing.chat import marks, probes
from tokenmill.tokenizing.chat.errors import ChatError
from tokenmill.tokenizing.chat.grammar import Closers, Grammar, Kinds
from tokenmill.tokenizing.chat.messages import REPLY, Message, Tools

TextRange = tuple[int, int]
# A reply's start and end, and None if it ends in a stop token. Otherwise the third is the stop
# token that the template writes elsewhere, or no text if there is none.
Reply = tuple[int, int, str | None]
_Closing = tuple[int, str]  # where a reply ends, and with which closer

_NOWHERE: _Closing = -1, ""
_SPACE = re.compile(r"\s*")


@dataclass(slots=True)
class Rendering:
    grammar: Grammar
    messages: list[Message]
    tools: Tools
    text: str
    places: marks.Places

    def replies(self) -> dict[int, Reply]:
        """The span of each reply, by the index of its message."""
        replies: dict[int, Reply] = {}
        floor = 0
        for index, message in enumerate(self.messages):
            if message["role"] == REPLY:
                replies[index] = self._reply(index, self._start(index, floor))
                floor = replies[index][1]
        return replies

    def _start(self, index: int, floor: int) -> int:
        """After the header that follows the message before. `floor` is the last reply's end."""
        if index == 0 or self.messages[index - 1]["role"] == REPLY:
            start = self._past_header(probes.leading_to(REPLY) if index else (), floor, {})
            if start is not None:
                return start
        # Templates move system messages, so the one before in the text may be an earlier one.
        for before in range(index - 1, -1, -1):
            message = self.messages[before]
            if message["role"] == REPLY:
                break
            position = self.places.ends.get(before, -1)
            if position >= floor:
                kinds = probes.leading_to(message["role"], after_question=before > 0)
                start = self._past_header(kinds, self._past_tail(message, position), message)
                if start is not None:
                    return start
        raise ChatError(f"cannot tell where the chat template starts message {index + 1}")

    def _past_tail(self, message: Message, position: int) -> int:
        if tail := marks.tail(message):
            for form in (tail, json.dumps(tail)[1:-1], tail.rstrip()):
                if self.text.startswith(form, position):
                    return position + len(form)
        return position

    def _past_header(self, before: Kinds, position: int, last: Message) -> int | None:
        try:
            headers = self.grammar.headers(before, self.tools)
        except ChatError:
            return None
        if before[-1:] == (REPLY,):
            closer = self.grammar.closers.inner.strip()
            headers = [h.removeprefix(closer).lstrip() for h in headers if h.startswith(closer)]
        elif before[-1:] == ("tool",):
            headers = [probes.for_result(header, last) for header in headers]
        position = self._past_space(position)
        for header in headers:
            if self.text.startswith(header, position):
                start = position + len(header)
                unfinished = self.text.startswith(self.grammar.header_tokens, start)
                return None if unfinished else start
        return None

    def _reply(self, index: int, start: int) -> Reply:
        message, places, grammar = self.messages[index], self.places, self.grammar
        following = bisect_right(places.context, start)
        if following < len(places.context):
            limit = places.context[following]
        else:
            limit = len(self.text.removesuffix(grammar.trailer))
        content_end, is_final = places.ends.get(index), index == len(self.messages) - 1
        closers = grammar.closers
        if "tool_calls" in message:
            closers = self._call_closers(index, start, limit)
            end, closer = self._closer_of_calls(message, closers.options(is_final), start, limit)
        elif content_end is None:
            end, closer = self._only_closer(closers.options(is_final), start, limit)
        else:
            end, closer = self._adjacent_closer(closers.options(is_final), content_end)
        last_mark = content_end or places.passages.get(index, [start])[-1]
        if not start <= last_mark <= end <= limit:
            raise ChatError(f"cannot tell where the chat template ends message {index + 1}")
        if grammar.is_stop(closer):
            return start, end, None
        return start, end, closers.ending if grammar.is_stop(closers.ending) else ""

    def _call_closers(self, index: int, start: int, limit: int) -> Closers:
        names = [call["function"]["name"] for call in self.messages[index]["tool_calls"]]
        if all(self.text.count(name, start, limit) >= names.count(name) for name in {*names}):
            with suppress(ChatError):
                return self.grammar.call_closers
        raise ChatError(f"the chat template cannot write the tool calls of message {index + 1}")

    def _closer_of_calls(
        self, reply: Message, closers: list[str], start: int, limit: int
    ) -> _Closing:
        """Text and calls may be turns of their own, so take the last, if it follows a call."""
        usual = self.grammar.closers.inner.strip()
        for closer in closers:
            if (at := self.text.rfind(closer, start, limit)) >= 0:
                end, name = at + len(closer), reply["tool_calls"][-1]["function"]["name"]
                last_turn = max(self.text.rfind(closer, start, at), start) if closer else start
                is_last = not usual or usual not in self.text[end:limit]
                if is_last and name in self.text[last_turn:end]:
                    return end, closer
        return _NOWHERE

    def _adjacent_closer(self, closers: list[str], content_end: int) -> _Closing:
        position = self._past_space(content_end)
        for closer in closers:
            if not closer.strip():
                # White space ends the reply, and a header may begin with more of it.
                found = self.text.rfind(closer, content_end, position)
                return (found + len(closer), closer) if found >= 0 else _NOWHERE
            if self.text.startswith(closer, position):
                return position + len(closer), closer
        return _NOWHERE

    def _only_closer(self, closers: list[str], start: int, limit: int) -> _Closing:
        """With two closers before the next message, either might be the reply's."""
        for closer in closers:
            if not closer:
                return limit, closer
            if count := self.text.count(closer, start, limit):
                end = self.text.index(closer, start) + len(closer)
                return (end, closer) if count == 1 else _NOWHERE
        return _NOWHERE

    def _past_space(self, position: int) -> int:
        space = _SPACE.match(self.text, position)
        return space.end() if space else position
