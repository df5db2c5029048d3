"""Ways to get shuffled int64 `input_ids` and `labels` from the same shards, and a timer."""

import json
import os
import time
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.corpus import corpus
from benchmarks.measure import WORK, cost_of, tokenize
from tokenmill import TokenLoader

SEQ_LEN, BATCH_SIZE = 2049, 32
os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"


class Speed(NamedTuple):
    first_batch_seconds: float
    million_tokens_a_second: float  # start-up included
    tokens: int


def shards():
    """The corpus as GPT-2 tokens. A rerun keeps the finished work."""
    folder = WORK / "shards"
    cost_of(tokenize(corpus(), folder, "--overwrite"))
    return folder


def speed_of(make_batches, steps=None):
    started = time.perf_counter()
    first, tokens = None, 0
    for batch in islice(make_batches(), steps):
        first = first or time.perf_counter() - started
        assert batch["input_ids"].dtype == batch["labels"].dtype == torch.int64
        tokens += batch["input_ids"].numel()
    return Speed(first, tokens / (time.perf_counter() - started) / 1e6, tokens)


def ours(path, **options):
    return TokenLoader(path, SEQ_LEN, BATCH_SIZE, **options)


def bare_gather(folder):
    """Rows of mapped files copied into a batch: no checksums, no resume, no ranks."""
    rows = []
    for chunk in json.loads(Path(folder, "index.json").read_text())["chunks"]:
        offset, count = 4 * (chunk["chunk_size"] + 2), chunk["dim"] // SEQ_LEN
        mapped = np.memmap(Path(folder, chunk["filename"]), np.uint16, "r", offset)
        rows.extend(np.asarray(mapped)[: count * SEQ_LEN].reshape(count, SEQ_LEN))
    order = np.random.default_rng(0).permutation(len(rows)).tolist()
    for first in range(0, len(order) - BATCH_SIZE + 1, BATCH_SIZE):
        ids = np.empty((BATCH_SIZE, SEQ_LEN), np.int64)
        for row, number in enumerate(order[first : first + BATCH_SIZE]):
            ids[row] = rows[number]
        yield {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(ids.copy())}


def litdata(path, workers, **options):
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    dataset = StreamingDataset(
        str(path), item_loader=TokensLoader(SEQ_LEN), shuffle=True, drop_last=True, **options
    )
    for rows in StreamingDataLoader(dataset, batch_size=BATCH_SIZE, num_workers=workers):
        ids = rows.long()
        yield {"input_ids": ids, "labels": ids.clone()}
