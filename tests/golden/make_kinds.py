"""Write golden datasets of format version 2. Once released, they must never be replaced.

Usage: python -m tests.golden.make_kinds
"""

import json
import shutil
import tempfile
from itertools import islice
from pathlib import Path

from tests.finetuning.support import CHAT, plain
from tests.support.datasets import build, write_jsonl
from tokenmill import TokenLoader

FOLDER = Path(__file__).parent / "v2-kinds"
ROWS = [
    {"n": n, "prompt": f"{n}+1=", "chosen": f"{n + 1}", "rejected": f"{n}" * (1 + n % 3)}
    for n in range(7)
]
ASKED = [{"role": "user", "content": "{prompt}"}]
SOURCES = {
    "preferences": [
        {"prompt": "{prompt}", "chosen": "{chosen}", "rejected": "{rejected}"},
        {"chosen": "{prompt} {chosen}", "rejected": "{prompt} {rejected}"},
        {"messages": ASKED, "chosen": "chosen", "rejected": "rejected"},
    ],
    "prompts": [
        {"prompt": "{prompt}", "train_on": "none"},
        {"messages": ASKED, "train_on": "none"},
    ],
}


def build_kind(folder, name, **settings):
    """Both splits of a dataset, so that an example's split is pinned too."""
    path = write_jsonl(folder / "in.jsonl", ROWS)
    (template := folder / "chat.jinja").write_text(CHAT)
    sources = [{"path": path, **keys} for keys in SOURCES[name]]
    shares = {"train": 0.7, "val": 0.3}
    return build(
        folder / name, *sources, chat_template=template, keep=["n"], split_into=shares, **settings
    )


def loader_of(folder):
    return TokenLoader(folder / "train", batch_size=2)


def main():
    FOLDER.mkdir()
    for name in SOURCES:
        with tempfile.TemporaryDirectory() as folder:
            built = build_kind(Path(folder), name)
            shutil.copytree(built, FOLDER / name, ignore=shutil.ignore_patterns(".tokenmill"))
        loader = loader_of(FOLDER / name)
        loader.seek(3)
        golden = {"state": loader.state_dict(), "next": plain(list(islice(loader, 6)))}
        text = json.dumps(golden).replace(f"{FOLDER}/", "")
        (FOLDER / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
