"""The code in the docs, so that tests run what readers are told."""

import re
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[2]


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def _defined_by(code):
    exec(code, names := {})
    return SimpleNamespace(**names)


format_reader = _defined_by(code_blocks("docs/format.md", "python")[0])
