"""Write `v2-examples`: each kind of example from release 2, with its workspace and a state.

Some of its datasets hold what has been corrected since. These files must never be replaced.

Usage, with commit dbd585f installed: python -m tests.golden.make_examples
"""

import json
import shutil
from pathlib import Path

from tests.finetuning.support import plain
from tests.golden.work import input_server
from tests.jobs.schedulers import built
from tests.support.datasets import SMALL_TOKENIZER, write_jsonl
from tokenmill import Recipe, TokenLoader

FOLDER = Path(__file__).parent / "v2-examples"
INPUTS = FOLDER / "inputs"

_CHAT = {"chat_template": "chat.jinja"}
_PAIR = {"prompt": "{question}", "chosen": " {answer}", "rejected": " {wrong}"}
_HALVES = {"split_into": {"train": 0.5, "val": 0.5}}
# For each dataset, the keys of its source and its own keys.
UNCHANGED = {
    "chats": ({"messages": "chat"}, {**_CHAT, "pack": {"length": 256}, "shuffle": True}),
    "completions": ({"prompt": "{question}", "completion": " {answer}"}, {"metadata": ["n"]}),
    "chat-preferences": ({"messages": "asked", "chosen": "good", "rejected": "bad"}, _CHAT),
    "prompts": ({"messages": "asked", "train_on": "none"}, {**_CHAT, "keep": ["answer"]}),
    "columns": ({"text": False}, {"keep": ["n", "answer"]}),
    "functions": (
        {"map": "steps.py:numbered"},
        {"clean": [{"function": "steps.py:public"}], "max_length": 64},
    ),
}
CORRECTED = {
    "empty-replies": ({"messages": "with_empty_reply"}, _CHAT),
    "control-tokens": ({"prompt": "{question}<|end|>", "completion": "{answer}"}, {}),
    "split-preferences": (_PAIR, _HALVES),
}
PRIVATE = "The safe opens with 4711"

_STEPS = """\
def numbered(row):
    try:
        return f"{row['note']} ({12 // row['n']})"
    except ZeroDivisionError:
        return row["note"]


def public(batch):
    return batch.filter(["safe" not in text for text in batch.values("text")], "private")
"""
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def go_on(name, output, **order):
    source, settings = (UNCHANGED | CORRECTED)[name]
    with input_server(INPUTS) as server:
        dataset = {"sources": [{"path": f"{server.url}/rows.jsonl", **source}], **settings}
        recipe = Recipe(tokenizer="tokenizer", datasets={name: dataset}, folder=INPUTS)
        return built(recipe, output, **order)[0]


def loader_of(output, name):
    folder = output / name / "train" if name.startswith("split") else output / name
    return TokenLoader(folder, batch_size=2)


def next_batches(loader):
    """Give the ids, the labels and the kept columns of the next two batches."""
    batches = iter(loader)
    wanted = ("input_ids", "labels", "n", "answer")
    found = [plain(next(batches)) for _ in range(2)]
    return [{k: v for k, v in batch.items() if k.endswith(wanted)} for batch in found]


def _turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def _row(n):
    question, answer, wrong = f"What is {n // 4} and 1?", f"It is {n // 4 + 1}.", f"Not {n}."
    return {
        "n": n,
        "question": question,
        "answer": answer,
        "wrong": wrong,
        "note": PRIVATE if n == 5 else f"The mill turned {n} times",
        "chat": _turns(question, answer, "Sure?", f"Yes, {n}."),
        "asked": _turns(question),
        "good": _turns(question, answer)[1:],
        "bad": _turns(question, wrong)[1:],
        "with_empty_reply": _turns(question, "", "Hello?", answer),
    }


def main():
    shutil.copytree(SMALL_TOKENIZER, INPUTS / "tokenizer", ignore=lambda *_: ["text.txt"])
    write_jsonl(INPUTS / "rows.jsonl", map(_row, range(32)))
    (INPUTS / "steps.py").write_text(_STEPS)
    (INPUTS / "chat.jinja").write_text(_TEMPLATE)
    expected = {}
    for name in UNCHANGED | CORRECTED:
        go_on(name, FOLDER)
        (loader := loader_of(FOLDER, name)).seek(1)
        expected[name] = {"state": loader.state_dict(), "next": next_batches(loader)}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    (FOLDER / "expected.json").write_text(text.replace(f"{FOLDER}/", ""))


if __name__ == "__main__":
    main()
