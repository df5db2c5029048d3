"""Find the messages of a plain conversation without rendering it a second time.

Its frame is the text that the template writes around the contents. That usually depends on the
roles alone, so it is rendered once for each sequence of roles, and compared with every text.
"""

import re
from functools import lru_cache

from tokenmill.tokenizing.chat.controls import Controls
from tokenmill.tokenizing.chat.errors import ChatError
from tokenmill.tokenizing.chat.marks import STEM, Places
from tokenmill.tokenizing.chat.messages import REPLY, Message
from tokenmill.tokenizing.chat.renderer import Renderer

_SLOT = re.compile(rf"{STEM}3(\d{{7}})")


class Frames:
    def __init__(self, renderer: Renderer, controls: Controls) -> None:
        self._renderer = renderer
        self._controls = controls
        self._frame = lru_cache(maxsize=256)(self._render_frame)

    def places(self, messages: list[Message], text: str, prompt: bool) -> Places | None:
        """Where marks would be in plain messages, if the text is the frame with their contents."""
        frame = self._frame(tuple([message["role"] for message in messages]), prompt)
        if frame is None or not text.startswith(frame[0]):
            return None
        places, position = Places({}, [], is_verbatim=True), len(frame[0])
        for index, message in enumerate(messages):
            content, following = message["content"], frame[index + 1]
            if not text.startswith(content, position):
                content = content.strip()
            body, after = content.rstrip(), position + len(content)
            if not body or body.endswith(">"):  # marks treat these specially
                return None
            if not (text.startswith(content, position) and text.startswith(following, after)):
                return None
            places.ends[index] = position + len(body)
            if message["role"] != REPLY:
                places.context.extend((position, position + len(body)))
            position = after + len(following)
        return places if position == len(text) else None

    def _render_frame(self, roles: tuple[str, ...], prompt: bool) -> list[str] | None:
        slots = [{"role": role, "content": f"{STEM}3{at:07}"} for at, role in enumerate(roles)]
        try:
            pieces = _SLOT.split(self._renderer.render(slots, None, prompt))
        except ChatError:
            return None
        in_order = [int(index) for index in pieces[1::2]] == list(range(len(roles)))
        may_forge = any(map(self._controls.is_unfinished, pieces[:-1:2]))
        return pieces[::2] if in_order and not may_forge else None
