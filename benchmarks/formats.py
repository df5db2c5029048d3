"""Whole commands that import tokenized corpora and read crawls, at one size and at ten times it.

Usage: python -m benchmarks.formats [MEGABYTES of the smaller corpus of ids]
"""

import gzip
import html
import shutil
import struct
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle

import numpy as np
import yaml

from benchmarks.measure import WORK, cost_of, python, table, tokenizer_file
from benchmarks.prose import prose_rows

FOLDER = WORK / "formats"
EOS = 50256
IDS_A_DOCUMENT = 1000
CRAWL_SHARE = 0.2  # of the size of the ids, since extracting text takes far longer
SOURCES = {
    "Megatron": {"path": "corpus.idx"},
    "Flat array": {"path": "corpus.bin", "format": "tokens", "dtype": "uint16"},
    "WET": {"path": "crawl.warc.wet.gz"},
    "WARC with extract_html": {"path": "crawl.warc.gz", "clean": ["extract_html"]},
}
MENU = "".join(f'<li class="item"><a href="/section/{n}">Section {n}</a></li>' for n in range(150))


def write_ids(megabytes):
    """One `.bin` serves both formats. The ids are random, which costs the same to import."""
    count, rng = int(megabytes * 1e6) // (2 * IDS_A_DOCUMENT), np.random.default_rng(0)
    with (FOLDER / "corpus.bin").open("wb") as file:
        for start in range(0, count, 10_000):
            ids = rng.integers(0, EOS, (min(count - start, 10_000), IDS_A_DOCUMENT), np.uint16)
            ids[:, -1] = EOS
            file.write(ids)
    with (FOLDER / "corpus.idx").open("wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1))
        file.write(np.full(count, IDS_A_DOCUMENT, "<i4"))
        file.write(np.arange(count) * 2 * IDS_A_DOCUMENT)
        file.write(np.arange(count + 1))
    return count * 2 * IDS_A_DOCUMENT


def write_archive(name, kind, blocks, megabytes):
    size = 0
    members = (
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nContent-Length: {len(block)}\r\n\r\n".encode()
        + block
        + b"\r\n\r\n"
        for block in blocks
    )
    with (FOLDER / name).open("wb") as file:
        for plain, packed in cycle((len(each), gzip.compress(each, 1)) for each in members):
            file.write(packed)
            if (size := size + plain) >= megabytes * 1e6:
                return size
    raise AssertionError("There is no prose.")


def served(text):
    story = "".join(f"<p>{html.escape(line)}</p>" for line in text.splitlines())
    page = f"<html><body><nav><ul>{MENU}</ul></nav><article>{story}</article></body></html>"
    return b"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n" + page.encode()


def write_inputs(megabytes):
    """Give each input's size when it is unpacked, in the order of `SOURCES`."""
    texts, crawled = [row["text"] for row in prose_rows(megabytes=5)], megabytes * CRAWL_SHARE
    ids = write_ids(megabytes)
    wet = write_archive("crawl.warc.wet.gz", "conversion", map(str.encode, texts), crawled)
    return ids, ids, wet, write_archive("crawl.warc.gz", "response", map(served, texts), crawled)


def main(megabytes):
    rows, tokenizer = [], tokenizer_file()
    for size in (megabytes, 10 * megabytes):
        FOLDER.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(1) as process:  # A child's peak memory starts from its parent's.
            sizes = process.submit(write_inputs, size).result()
        for (name, source), read in zip(SOURCES.items(), sizes, strict=True):
            recipe = {
                "tokenizer": tokenizer,
                "output": "out",
                "datasets": {".": {"sources": [source], "check_ids": False}},  # They are random.
            }
            (FOLDER / "recipe.yaml").write_text(yaml.safe_dump(recipe))
            cost = cost_of(python("tokenmill", "run", FOLDER / "recipe.yaml", "--workers", 2))
            figures = (read / 1e6, cost.seconds, read / 1e6 / cost.seconds, cost.megabytes)
            rows.append([name, *(f"{each:,.1f}" for each in figures)])
            shutil.rmtree(FOLDER / "out")
        shutil.rmtree(FOLDER)
    table(
        ["Input", "MB unpacked", "Seconds", "MB/s", "Largest process, MB"],
        sorted(rows, key=lambda row: row[0]),
    )


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 200)
