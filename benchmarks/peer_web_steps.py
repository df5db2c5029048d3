"""datatrove's URL filter and its ftfy step, in an environment of its own.

Usage: python -m benchmarks.peer_web_steps FOLDER
"""

import json
import os
import sys
import time
from pathlib import Path

from datatrove.data import Document
from datatrove.pipeline.filters import URLFilter
from datatrove.pipeline.formatters import FTFYFormatter
from tldextract import TLDExtract


def own_bytes():
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def main(folder):
    inputs = json.loads((folder / "inputs.json").read_text())
    documents = [Document("", "", metadata={"url": url}) for url in inputs["urls"]]
    before, started = own_bytes(), time.process_time()
    step = URLFilter(
        extra_domains=(folder / "domains").open(),
        extra_urls=(folder / "urls").open(),
        banned_words=(folder / "words").open(),
        soft_banned_words=(folder / "soft_words").open(),
        banned_subwords=(folder / "substrings").open(),
        use_integrated_lists=False,
    )
    step.tldextractor = TLDExtract(suffix_list_urls=(), cache_dir=None)  # It would download.
    step.filter(documents[0])
    found = {"load": time.process_time() - started, "memory": own_bytes() - before}
    started = time.process_time()
    kept = [row for row, document in enumerate(documents) if step.filter(document) is True]
    found["urls"] = [kept, time.process_time() - started]
    fixer = FTFYFormatter()
    for key in ("texts", "bad"):
        started = time.process_time()
        found[key] = [list(map(fixer.format, inputs[key])), time.process_time() - started]
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
