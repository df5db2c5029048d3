"""The jobs whose finished and interrupted work a released tokenmill left in `v1/work`.

Their inputs are served over loopback, because a local file's version includes its change time,
which no checkout keeps.
"""

import hashlib
import shutil
from contextlib import contextmanager
from pathlib import Path

from tests.support.proxy import Proxy
from tests.support.web import files_of
from tokenmill import Recipe

FOLDER = Path(__file__).parent / "v1/work"
INPUTS = FOLDER / "inputs"
# A group of small files ends by a hash of a name. Each of these ends one, so each is a unit.
FILES = ["a430.jsonl", "b288.jsonl", "c655.jsonl"]
APPENDED = "d.jsonl"

_CHAT = {"messages": "chat", "train_on": "last"}
_MAP = {"map": "steps.py:shout", "columns": ["text", "n"], "sample": 0.9, "repeat": 2}
_TABLE = {"format": "csv", "delimiter": ";", "quoting": False, "encoding": "cp1252", "limit": 3}
# For each job, the keys of its source and those of its dataset.
JOBS = {
    "plain": ({}, {"chunk_tokens": 4000}),
    "mapped": (_MAP, {"split_into": {"train": 0.75, "val": 0.25}, "bos": "<|end|>"}),
    "corpus": ({}, {"dedup": True, "shuffle": True, "exclude": "held", "chunk_tokens": 400}),
    "chats": (_CHAT, {"chat_template": "chat.jinja", "pack": {"length": 96}, "keep": ["n?"]}),
    "pairs": (
        {"encoder_text": "{n}: {text}", "decoder_text": "{chat[1].content}"},
        {"max_length": 12, "max_decoder_length": 6, "overlong": "truncate", "dtype": "int32"},
    ),
}
# The job behind each interrupted output, and the write after which its worker was killed.
INTERRUPTED = {
    "plain-half": ("plain", r"\.tokenmill/receipts/", 2),
    "mapped-half": ("mapped", r"\.tokenmill/receipts/", 4),
    "corpus-hashing": ("corpus", r"out/\.tokenmill/scratch/receipts/", 3),
    "corpus-spilling": ("corpus", r"out/\.tokenmill/receipts/", 2),
    "corpus-gathered": ("corpus", r"out/\.tokenmill/scratch/done-", 1),
    "chats-half": ("chats", r"\.tokenmill/receipts/", 2),
}


def recipe_of(job, url, appended=False):
    source, settings = JOBS[job]
    paths = [f"{url}/{name}" for name in FILES + [APPENDED] * appended]
    datasets = {"out": {"sources": [{"path": paths, **source}], **settings}}
    if job == "plain":
        table = {"path": f"{url}/table.txt", "text": "{title}\n{body?}", **_TABLE}
        lines = {"path": f"{url}/table.txt", "text_by": "line", "encoding": "cp1252"}
        lenient = {"max_bad_rows": 2, "invalid_text": "fail", "damaged_files": "skip", "eos": False}
        datasets["table"] = {"sources": [table, lines], **lenient}
    if job == "corpus":
        datasets["held"] = {"sources": [{"path": f"{url}/held.jsonl"}]}
    return Recipe(tokenizer="tokenizer", seed=3, datasets=datasets, folder=INPUTS)


@contextmanager
def input_server(folder=INPUTS):
    files = files_of(folder)

    def answer(request):
        reply, path = files(request), folder / request.path.lstrip("/")
        if path.is_file():
            reply.headers["ETag"] = f'"{hashlib.sha256(path.read_bytes()).hexdigest()}"'
        return reply

    with Proxy(answer) as server:
        yield server


def files_read(server):
    """Planning asks for one byte of each file, so only longer replies show that it was read."""
    return sorted(r.path.lstrip("/") for r in server.seen("GET") if r.sent > 1)


def copy_of(name, folder):
    return Path(shutil.copytree(FOLDER / name, folder / name))
