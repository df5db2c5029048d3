"""One tokenizer in both libraries, to render the templates that trl ships with each."""

import json
from itertools import groupby
from types import SimpleNamespace
from unittest.mock import patch

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

from tests.chat import stock, vocabularies
from tokenmill.tokenizing.chat.format import load_chat_format
from tokenmill.tokenizing.chat.sandbox import TODAY
from tokenmill.tokenizing.tokenizer import load_tokenizer

FILES = stock.templates()


class Pair:
    """One tokenizer, in both libraries."""

    def __init__(self, folder, definition, without=(), **flags):
        special = [token for token in stock.control_tokens() if not token.startswith(without)]
        names = {"bos_token": stock.BOS, "eos_token": stock.EOS}
        self.location = vocabularies.save(
            folder, definition, special, stock.PLAIN, **flags, **names
        )
        self.ours = load_tokenizer(self.location)
        self.theirs = PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json", **names)

    def examples(self, name, messages, tools):
        chat = load_chat_format(self.ours, self.location, str(FILES[name]))
        return [
            (ids.tolist(), mask.tolist()) for ids, mask in chat.encode(self.ours, messages, tools)
        ]

    def encode(self, name, messages, tools):
        (only,) = self.examples(name, messages, tools)
        return only

    def apply(self, name, messages, tools, **options):
        template = FILES[name].read_text()
        try:
            with patch.object(chat_template_utils, "datetime", SimpleNamespace(now=lambda: TODAY)):
                return self.theirs.apply_chat_template(
                    messages, tools=tools, chat_template=template, **options
                )
        except (TemplateError, TypeError):
            return None

    def reference_ids(self, name, messages, tools):
        """From the first form of the conversation of which the template writes all."""
        for form in (messages, with_parts(messages), with_string_arguments(messages)):
            text = self.apply(name, form, tools, tokenize=False) or ""
            if all(said in text for said in sayings(messages)) and "'type': 'text'" not in text:
                return self.apply(name, form, tools)["input_ids"]
        return None

    def reference_mask(self, name, messages, tools, ids):
        """From the `_training` twin, or from the template's own generation markers."""
        name = f"{name}_training" if f"{name}_training" in FILES else name
        if "endgeneration" not in FILES[name].read_text():
            return None
        for form in (messages, with_parts(messages)):
            found = self.apply(name, form, tools, return_assistant_tokens_mask=True)
            if found and found["input_ids"] == ids:
                return [bool(flag) for flag in found["assistant_masks"]]
        return None

    def runs(self, ids, mask):
        groups = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
        return [self.theirs.decode([id_ for id_, _ in run]) for on, run in groups if on]

    def only(self, ids, mask, other):
        """The texts that one mask has and the other lacks."""
        return set(self.runs(ids, [a and not b for a, b in zip(mask, other, strict=True)]))


def with_parts(messages):
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]


def with_string_arguments(messages):
    def as_string(call):
        arguments = json.dumps(call["function"]["arguments"])
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        m | {"tool_calls": [as_string(c) for c in m["tool_calls"]]} if "tool_calls" in m else m
        for m in messages
    ]


def sayings(messages):
    return [
        m["tool_calls"][0]["function"]["arguments"]["city"]
        if "tool_calls" in m
        else m["content"].strip()
        for m in messages
    ]
