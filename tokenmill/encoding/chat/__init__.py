"""From conversations to token ids and loss masks."""

from tokenmill.encoding.chat.errors import ChatError
from tokenmill.encoding.chat.format import ChatFormat, load_chat_format

__all__ = ["ChatError", "ChatFormat", "load_chat_format"]
