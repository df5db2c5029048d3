"""Near-dedup: the speed of signatures beside Daft, its decisions against brute force, and copies.

    python -m benchmarks.near [COPIES]

Daft comes from the environment `.venv-datatrove`. The copies run as whole commands, at a tenth of
COPIES (a million by default) and at all of it. A smaller number also shrinks the other parts.
"""

import json
import random
import re
import shutil
import subprocess
import sys
import time
from collections import Counter, defaultdict

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import ROOT, WORK, cost_of, python, table, tokenizer_file
from benchmarks.prose import prose_rows
from tokenmill import open_dataset
from tokenmill.curation.similarity import bands

FOLDER = WORK / "near"
_DAFT = """
import json, sys, time
import daft
from daft.functions import minhash, normalize

frame = daft.from_pydict({"text": json.load(sys.stdin)}).collect()
options = dict(remove_punct=True, lowercase=True, nfd_unicode=True, white_space=True)
words = normalize(frame["text"], **options)
times = []
for _ in range(3):
    started = time.process_time()
    frame.select(minhash(words, num_hashes=112, ngram_size=5, hash_function="xxhash")).collect()
    times.append(time.process_time() - started)
print(min(times))
"""


def signing(texts):
    from tokenmill.curation.kernels.minhash import signatures

    column, times = pa.array(texts, pa.large_string()), []
    for _ in range(4):  # The first loads the kernel.
        started = time.process_time()
        signatures(column, bands(0.8))
        times.append(time.process_time() - started)
    command = ["env", "DO_NOT_TRACK=1", ROOT / ".venv-datatrove/bin/python", "-c", _DAFT]
    daft = float(subprocess.check_output(command, input=json.dumps(texts), text=True))
    megabytes, ours = sum(len(text.encode()) for text in texts) / 1e6, min(times)
    table(
        [f"Signatures of {megabytes:.0f} MB, with shingling", "Minima", "MB a CPU-second", "Ratio"],
        [
            ["tokenmill", 512, f"{megabytes / ours:.0f}", f"{daft / ours:.1f}x"],
            ["Daft", 112, f"{megabytes / daft:.0f}", "1x"],
        ],
    )


def edited(text, share, rng):
    """Replace about that share of the words, or cut off or add five times as many at an end."""
    words = text.split(" ")
    count = max(1, round(share * len(words)))
    added = [f"x{rng.getrandbits(32)}" for _ in range(5 * count)]
    if (way := rng.randrange(4)) < 2:
        return " ".join(words[5 * count :] if way else words + added)
    for at, word in zip(rng.sample(range(len(words)), count), added, strict=False):
        words[at] = word
    return " ".join(words)


def planted(pages, rng):
    """Add edited copies, chains of edits, and pages that are mostly one template."""
    texts = pages + [edited(page, 0.07 * rng.random() ** 2, rng) for page in pages for _ in "ab"]
    for page in pages[:: len(pages) // 4]:
        texts += [page := edited(page, 0.004, rng) for _ in range(50)]
    template = " ".join(" ".join(pages).split()[:150])
    framed = [" ".join([template, *page.split()[-45:]]) for page in pages[-300:]]
    texts += framed + [edited(page, 0.005, rng) for page in framed[::3]]
    return rng.sample(texts, len(texts))


def similarities(texts):
    """Give each text its exact Jaccard similarity to each earlier one with a 5-gram in common."""
    holders, sizes, found = defaultdict(list), [], []
    for row, text in enumerate(texts):
        words, shared = re.findall(r"[^\W_]+", text.casefold()), Counter()
        own = set(map(hash, zip(*(words[first:] for first in range(5)), strict=False)))
        for shingle in own:
            shared.update(holders[shingle])
            holders[shingle].append(row)
        sizes.append(len(own))
        found.append({n: both / (len(own) + sizes[n] - both) for n, both in shared.items()})
    return found


def run(batches):
    """Run a job with near_dedup on these lists of texts, and return its cost."""
    shutil.rmtree(FOLDER, ignore_errors=True)
    (FOLDER / "input").mkdir(parents=True)
    for number, texts in enumerate(batches):
        pq.write_table(pa.table({"text": texts}), FOLDER / f"input/{number:04}.parquet")
    dataset = {"sources": [{"path": "input"}], "near_dedup": True}
    recipe = {"tokenizer": tokenizer_file(), "output": "data", "datasets": {"web": dataset}}
    (FOLDER / "recipe.yaml").write_text(json.dumps(recipe))
    return cost_of(python("tokenmill", "run", FOLDER / "recipe.yaml", "--workers", 2))


def decisions(pages):
    texts = planted(pages, random.Random(0))
    run([texts])
    listed = subprocess.check_output(python("tokenmill", "dropped", FOLDER / "data/web", "--json"))
    gone, similar = (
        {json.loads(line)["row"] - 1 for line in listed.splitlines()},
        similarities(texts),
    )
    close = [(a, b) for a, own in enumerate(similar) for b, value in own.items() if value > 0.9]
    found = sum(a in gone or b in gone for a, b in close)
    best = [max([0, *(v for n, v in similar[row].items() if n not in gone)]) for row in gone]
    table(
        [f"{len(texts):,} texts, of which {len(gone):,} went", "Result"],
        [
            [
                f"Of {len(close):,} pairs above 0.9, those not both kept",
                f"{found / len(close):.2%}",
            ],
            ["Removed though under 0.65 to every kept text", sum(v < 0.65 for v in best)],
            ["The least similarity of a removed text to a kept one", f"{min(best):.3f}"],
        ],
    )


def copies(page, count, edits):
    words, rng = re.findall(r"[a-z]+", page)[:100], random.Random(0)
    for start in range(0, count, 50_000):
        texts = []
        for number in range(start, min(start + 50_000, count)):
            own = list(words)
            for _ in range(edits if number else 0):
                own[rng.randrange(len(own))] = f"x{number}"
            texts.append(" ".join(own))
        yield texts


def growth(page, count):
    rows = []
    for name, edits in {"Exact": 0, "With 2 words changed, at about 0.81": 2}.items():
        costs = [run(copies(page, size, edits)) for size in (count // 10, count)]
        figures = [f"{cost.seconds:.1f} s, {cost.megabytes:.0f} MB" for cost in costs]
        kept = len(open_dataset(FOLDER / "data/web"))
        rows.append([name, *figures, f"{costs[1].seconds / costs[0].seconds:.1f}x", f"{kept:,}"])
    sizes = [f"{count // 10:,}", f"{count:,}"]
    table(["Copies of 100 words", *sizes, "Time", "Kept"], rows)


def main(count=1_000_000):
    scale = min(1, max(0.1, count / 1_000_000))
    # This comes first, since a child's peak memory starts from its parent's.
    growth(" ".join(row["text"] for row in prose_rows("main", 0.01)), count)
    decisions([row["text"] for row in prose_rows("held-out", 6 * scale)])
    signing([row["text"] for row in prose_rows("main", 30 * scale)])
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
