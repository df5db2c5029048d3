"""About 580 MB of real, unrepeated text from Debian's packages, as 20 or so jsonl.zst files.

Tokenizers cache words, so generated or repeated text would flatter them. Needs apt-get and
dpkg-deb; it downloads the packages but installs nothing.
"""

import gzip
import html
import itertools
import json
import re
import shutil
import subprocess
import tarfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import zstandard

from benchmarks.measure import WORK

FILE_BYTES = 32_000_000
CODE_BYTES = 400_000_000


def corpus():
    """The corpus's folder, built on first use."""
    folder = WORK / "corpus"
    if not folder.exists():
        # Elsewhere, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as process:
            process.submit(build, folder).result()
    return folder


def build(folder):
    staging = WORK / "corpus-unfinished"
    shutil.rmtree(staging, ignore_errors=True)
    (staging / "text").mkdir(parents=True)
    for kind, (patterns, extract) in KINDS.items():
        trees = (fetch(pattern, staging) for pattern in patterns)
        save(kind, itertools.chain.from_iterable(map(extract, trees)), staging / "text")
    (staging / "text").rename(folder)
    shutil.rmtree(staging)


def fetch(pattern, into):
    names = subprocess.check_output(["apt-cache", "pkgnames"], text=True).split()
    package = max((name for name in names if re.fullmatch(pattern, name)), default=None)
    if package is None:
        raise SystemExit(f"apt knows no package like {pattern}. Run apt-get update first.")
    print(f"Fetching {package}", flush=True)
    subprocess.run(["apt-get", "download", package], cwd=into, check=True, capture_output=True)
    (archive,) = into.glob(f"{package}_*.deb")
    subprocess.run(["dpkg-deb", "--extract", archive, into / package], check=True)
    return into / package


def dictionary_entries(tree):
    for packed in tree.rglob("*.dict.dz"):
        text = gzip.decompress(packed.read_bytes()).decode(errors="replace")
        yield from re.split(r"\n(?=\S)", text)


def manual_pages(tree):
    return (page.read_text(errors="replace") for page in sorted(tree.rglob("*.rst.txt")))


def translated_pages(tree):
    used = set()  # each language repeats what it has not translated
    for page in sorted(tree.rglob("*.html")):
        paragraphs = []
        for markup in page.read_text(errors="replace").split("</div>"):
            paragraph = " ".join(html.unescape(re.sub("<[^>]*>", "", markup)).split())
            if paragraph not in used:
                used.add(paragraph)
                paragraphs.append(paragraph)
        yield "\n\n".join(paragraphs)


def c_files(tree):
    budget = CODE_BYTES
    with tarfile.open(next(tree.rglob("linux-source*.tar.xz"))) as sources:
        for entry in (e for e in sources if e.isfile() and e.name.endswith(".c")):
            yield sources.extractfile(entry).read().decode(errors="replace")
            if (budget := budget - entry.size) < 0:
                break


def save(kind, texts, folder):
    rows = ({"id": f"{kind}/{n}", "text": text} for n, text in enumerate(texts) if text.strip())
    lines = (json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows)
    for number in itertools.count():
        content = bytearray()
        while len(content) < FILE_BYTES and (line := next(lines, None)):
            content += line
        if not content:
            return
        Path(folder, f"part-{kind}-{number:02d}.jsonl.zst").write_bytes(zstandard.compress(content))


KINDS = {
    "dictionary": (["dict-gcide", "dict-wn"], dictionary_entries),
    "manuals": ([r"linux-doc-[\d.]+", r"python3\.\d+-doc"], manual_pages),
    "handbook": (["debian-handbook"], translated_pages),
    "code": ([r"linux-source-[\d.]+"], c_files),
}

if __name__ == "__main__":
    print(corpus())
