"""Find where a template has put each message, and make sure that it has only put them there."""

import re
from collections import Counter
from functools import cached_property, lru_cache

from tokenmill.tokenizing.chat import marks, probes
from tokenmill.tokenizing.chat.controls import SEAL, Controls
from tokenmill.tokenizing.chat.errors import ChatError
from tokenmill.tokenizing.chat.frames import Frames
from tokenmill.tokenizing.chat.messages import Message, Tools, is_plain
from tokenmill.tokenizing.chat.renderer import Render, Renderer

_ROLE = re.compile("system|developer|user|assistant", re.IGNORECASE)


class Locator:
    def __init__(self, renderer: Renderer, controls: Controls) -> None:
        """No data may give one of these `controls`."""
        self._renderer = renderer
        self._controls = controls
        self._frames = Frames(renderer, controls)
        self._built_tokens = lru_cache(maxsize=256)(self._probe_built_tokens)

    def render(
        self, messages: list[Message], tools: Tools, prompt: bool
    ) -> tuple[str, marks.Places]:
        renderer, are_plain = self._renderer, all(map(is_plain, messages))
        text = (renderer.render_plain if are_plain else renderer.render)(messages, tools, prompt)
        if tools and not renderer.shows_tools(messages, tools, text):
            raise ChatError(
                "the chat template leaves out tool definitions. Set chat_template to one that "
                "writes them. If the messages describe them, set tools to false in the source"
            )
        places = self._frames.places(messages, text, prompt) if are_plain and not tools else None
        return text, places or self._marked_places(messages, tools, prompt, text)

    def _marked_places(
        self, messages: list[Message], tools: Tools, prompt: bool, text: str
    ) -> marks.Places:
        sealed = self._render_sealed(marks.marked(messages), tools, prompt)
        without_marks, places = marks.unmarked(sealed.replace(SEAL, ""), messages)
        if without_marks != text:
            raise ChatError("the chat template rewrites message text in a way that hides the turns")
        for index, message in enumerate(messages):
            if index not in places.ends and _must_show(message):
                raise ChatError(f"the chat template leaves out message {index + 1}")
            if len(message.get("tool_calls", ())) > 1 and not self._renderer.shows_every_call:
                raise ChatError(
                    f"the chat template cannot write the tool calls of message {index + 1}, "
                    "since it has several"
                )
        if unsealed := self._controls.pattern.findall(marks.without_marks(sealed)):
            built = self._built_tokens(tuple(map(probes.kind_of, messages)), bool(tools), prompt)
            for token, count in Counter(unsealed).items():
                # Only the number of a role's tokens does not depend on what the messages say.
                if not built[token] or (count > built[token] and _ROLE.search(token)):
                    raise ChatError(
                        f"the chat template would make the control token {token} of the row's data"
                    )
        return places

    @cached_property
    def _render_sealed(self) -> Render:
        return self._renderer.rewritten(self._controls.sealed)

    def _probe_built_tokens(
        self, kinds: tuple[str, ...], has_tools: bool, prompt: bool
    ) -> Counter[str]:
        """Count the tokens that the template builds whatever the data, such as from a role."""
        messages = probes.conversation(*kinds)
        text = self._render_sealed(messages, probes.TOOLS if has_tools else None, prompt)
        return Counter(self._controls.pattern.findall(text))


def _must_show(message: Message) -> bool:
    """Text beside a tool call must show only where it is trained."""
    return marks.takes_mark(message) and bool(message["content"]) and "tool_calls" not in message
