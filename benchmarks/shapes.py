"""The corpus in other shapes. Each is made on first use, in a process of its own.

Usage: python -m benchmarks.shapes NAME
"""

import io
import shutil
import subprocess
import sys
from collections import deque

import zstandard

from benchmarks.corpus import corpus
from benchmarks.measure import WORK, python

SMALL_FILES = 20_000


def shaped(name):
    """Elsewhere, since a child's peak memory starts from its parent's."""
    if not (WORK / name).exists():
        subprocess.run(python("benchmarks.shapes", name), check=True)
    return WORK / name


def texts():
    for path in sorted(corpus().iterdir()):
        yield path.name.removesuffix(".jsonl.zst"), zstandard.decompress(path.read_bytes())


def tenfold(folder):
    """Each copy's documents start with its number, so that copies are not duplicates."""
    for name, text in texts():
        for copy in range(10):
            marked = text.replace(b'", "text": "', b'", "text": "%d ' % copy)
            (folder / f"{copy}-{name}.jsonl.zst").write_bytes(zstandard.compress(marked))


def one_file(folder):
    with zstandard.open(folder / "all.jsonl.zst", "wb") as file:
        for _, text in texts():
            file.write(text)


def small_files(folder):
    """In the same order, and as even in size as whole documents allow."""
    lines = deque(line for _, text in texts() for line in io.BytesIO(text))
    left = sum(map(len, lines))
    for number in range(SMALL_FILES):
        content, share = bytearray(), left / (SMALL_FILES - number)
        while len(content) < share and len(lines) >= SMALL_FILES - number:
            content += lines.popleft()
        left -= len(content)
        (folder / f"{number:05}.jsonl.zst").write_bytes(zstandard.compress(content))


def parquet(folder):
    """With pyarrow's defaults: Snappy, and here one row group to a file."""
    from pyarrow import json, parquet

    for name, text in texts():
        table = json.read_json(io.BytesIO(text), json.ReadOptions(block_size=64 << 20))
        parquet.write_table(table, folder / f"{name}.parquet")


if __name__ == "__main__":
    staging = WORK / "unfinished"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    {each.__name__: each for each in (tenfold, one_file, small_files, parquet)}[sys.argv[1]](
        staging
    )
    staging.rename(WORK / sys.argv[1])
