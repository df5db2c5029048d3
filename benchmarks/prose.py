"""Real English prose that the quality filters mostly keep, as rows of `url` and `text`.

It comes from Debian's packages of books, commentaries and manuals, cut into pages as long as the
web's. The files named held-out-* come from other packages than those named main-*, and no rule
was tuned on them. Needs apt-get and dpkg-deb; it downloads the packages but installs nothing.

Usage: python -m benchmarks.prose
"""

import gzip
import html
import json
import re
import shutil
import struct
import zlib
from concurrent.futures import ProcessPoolExecutor
from random import Random

import zstandard

from benchmarks.corpus import fetch
from benchmarks.measure import WORK

FILES = {"main": 6, "held-out": 2}
PAGE_LENGTHS = 1_000, 8_000
SHORTEST_PAGE = 200
_NOT_PROSE = re.compile(r"<(head|script|style|pre|table|nav|note|svg)\b.*?</\1>", re.S | re.I)
_BLOCK = re.compile(r"</?(?:p|div|h\d|li|dt|dd|br|blockquote|title|chapter)\b[^>]*>", re.I)


def prose():
    """The folder, built on first use."""
    folder = WORK / "prose"
    if not folder.exists():
        # Elsewhere, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as process:
            process.submit(build, folder).result()
    return folder


def prose_rows(part="*", megabytes=None):
    """The rows of "main", of "held-out" or of both. They are shuffled, so a start is a sample."""
    rows, size = [], 0
    for path in sorted(prose().glob(f"{part}-*.jsonl.zst")):
        for line in zstandard.decompress(path.read_bytes()).splitlines():
            rows.append(json.loads(line))
            size += len(rows[-1]["text"].encode())
            if megabytes is not None and size >= megabytes * 1e6:
                return rows
    return rows


def build(folder):
    staging = WORK / "prose-unfinished"
    shutil.rmtree(staging, ignore_errors=True)
    (staging / "text").mkdir(parents=True)
    for part, packages in PACKAGES.items():
        rng, rows = Random(0), []
        for package, read in packages.items():
            tree = fetch(package, staging)
            for number, text in enumerate(pages(read(tree), rng)):
                rows.append({"url": f"https://{tree.name}.example/{number}", "text": text})
        rng.shuffle(rows)
        lines = [json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows]
        for number in range(FILES[part]):
            content = zstandard.compress(b"".join(lines[number :: FILES[part]]))
            (staging / "text" / f"{part}-{number:02d}.jsonl.zst").write_bytes(content)
    (staging / "text").rename(folder)
    shutil.rmtree(staging)


def pages(works, rng):
    """Cut each work between paragraphs. Packages repeat much, so a paragraph is used only once."""
    used = set()
    for paragraphs in works:
        page, length = "", rng.randint(*PAGE_LENGTHS)
        for paragraph in (" ".join(each.split()) for each in paragraphs):
            if paragraph and paragraph not in used:
                used.add(paragraph)
                page += f"\n{paragraph}" if page else paragraph
            if len(page) >= length:
                yield page
                page, length = "", rng.randint(*PAGE_LENGTHS)
        if len(page) >= SHORTEST_PAGE:
            yield page


def paragraphs_of(markup):
    blocks = _BLOCK.split(_NOT_PROSE.sub("", markup))
    return [html.unescape(re.sub("<[^>]*>", "", block)) for block in blocks]


def html_pages(pattern="*.html"):
    def read(tree):
        paths = (path for path in sorted(tree.rglob(pattern)) if path.is_file())
        return (paragraphs_of(path.read_text(errors="replace")) for path in paths)

    return read


def sword_books(tree):
    """A SWORD module is zlib streams of markup, with their places in a file beside it."""
    for path in sorted(tree.rglob("*.?zz")):
        packed, index = path.read_bytes(), path.with_name(path.name[:-1] + "s").read_bytes()
        for start, size, _ in struct.iter_unpack("<III", index):
            markup = zlib.decompress(packed[start : start + size])
            yield paragraphs_of(markup.decode(errors="replace"))


def r_novels(tree):
    """R stores each novel as a zlib stream of lines, each after its type and its length."""
    rest = next(tree.rglob("Rdata.rdb")).read_bytes()
    while rest:
        stream = zlib.decompressobj()
        data, rest = stream.decompress(rest[4:]), stream.unused_data
        lines = re.split(rb"\0[\0\4][\0\x40\x80]\x09\0\0\0.", data, flags=re.S)[1:]
        yield b"\n".join(lines).decode(errors="replace").split("\n\n")


def dictionary(tree):
    for packed in tree.rglob("*.dict.dz"):
        yield re.split(r"\n\s*\n", gzip.decompress(packed.read_bytes()).decode(errors="replace"))


PACKAGES = {
    "main": {
        "anarchism": html_pages(),
        "debian-handbook": html_pages("en-US/*.html"),
        r"postgresql-doc-\d+": html_pages(),
        "sqlite3-doc": html_pages(),
        "sword-comm-mhcc": sword_books,
        "sword-comm-tdavid": sword_books,
    },
    "held-out": {
        "debian-policy": html_pages(),
        "developers-reference": html_pages(),
        "dict-devil": dictionary,
        "python-django-doc": html_pages(),
        "r-cran-janeaustenr": r_novels,
        "r-doc-html": html_pages(),
        "sword-text-web": sword_books,
    },
}

if __name__ == "__main__":
    print(prose())
