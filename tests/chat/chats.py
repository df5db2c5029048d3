"""Small templates with the habits of real ones, and a way to read what is trained."""

from itertools import groupby

from tokenmill.tokenizing.backend import compile_backend
from tokenmill.tokenizing.chat.format import ChatFormat
from tokenmill.tokenizing.tokenizer import load_tokenizer

SPECIAL = ["<s>", "</s>", "<|turn|>", "<|over|>", "<|call|>"]
PLAIN = ["<think>", "</think>", "<Q>", "<A>"]

PROMPT = "{% if add_generation_prompt %}<|turn|>assistant{{ '\n' }}{% endif %}"


def each_turn(body, after=PROMPT):
    turn = "<|turn|>{{ m.role }}{{ '\n' }}" + body + "<|over|>{{ '\n' }}"
    return "{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}" + after


TURNS = each_turn("{{ m.content }}")
TRIMMING = each_turn("{{ m.content | trim }}")
FORGETFUL = each_turn(
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content if loop.last or m.role != 'assistant' else m.content.split('</think>')[-1] }}"
)
CALLING = "{% if tools %}{{ tools | tojson }}{% endif %}" + each_turn(
    "{{ m.content | tojson if m.role == 'tool' else m.content }}{% for c in m.tool_calls %}"
    "<|call|>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[Q] {{ m.content }} [A]"
    "{% else %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
)


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def result(content):
    return {"role": "tool", "content": content}


def calling(arguments, name="find"):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


class Model:
    """A tokenizer, beside the library's own reading of its file."""

    def __init__(self, location):
        self.location = location
        self.tokenizer = load_tokenizer(location)
        with open(f"{location}/tokenizer.json", "rb") as file:
            self.library = compile_backend(file.read(), match_special=True)

    def examples(self, template, messages, tools=None, train_on="all", **settings):
        chat = ChatFormat(template, (("bos_token", "<s>"), ("eos_token", "</s>")), **settings)
        found = chat.encode(self.tokenizer, messages, tools, train_on)
        return [(ids.tolist(), mask.tolist()) for ids, mask in found]

    def encode(self, *conversation, **options):
        (only,) = self.examples(*conversation, **options)
        return only

    def shown(self, *conversation, **options):
        """The text of each example, with what is trained in brackets."""
        return [
            "".join(f"[{text}]" if on else text for on, text in self._runs(*example))
            for example in self.examples(*conversation, **options)
        ]

    def text(self, *conversation):
        return self.library.decode(self.encode(*conversation)[0])

    def trained(self, *conversation, **options):
        """The text of each run of trained tokens."""
        examples = self.examples(*conversation, **options)
        return [text for example in examples for on, text in self._runs(*example) if on]

    def _runs(self, ids, mask):
        runs = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
        return [(on, self.library.decode([id_ for id_, _ in run])) for on, run in runs]

    def controls(self, *conversation):
        names = {self.library.token_id(name): name for name in SPECIAL}
        return [names[id_] for id_ in self.encode(*conversation)[0] if id_ in names]
