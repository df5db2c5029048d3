"""LitGPT's own data module, on what `tokenmill run` wrote."""

import json
from collections import Counter

import numpy as np
import pytest
from litgpt.data import TinyLlama

from tests.support.datasets import SMALL_TOKENIZER, cli, write_jsonl
from tokenmill import open_dataset

BLOCK = 17


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tinyllama")
    datasets = {}
    for name in ("slimpajama/train", "slimpajama/val", "starcoder"):
        rows = ({"text": f"{n} {name} {n * 7919}"} for n in range(600))
        path = write_jsonl(folder / f"{name}.jsonl.zst", rows)
        datasets[name] = {"sources": [{"path": str(path)}], "chunk_tokens": 1000}
    recipe = {"tokenizer": str(SMALL_TOKENIZER), "output": "data", "datasets": datasets}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    finished = cli("run", folder / "recipe.yaml", "--workers", 1)
    assert finished.returncode == 0, finished.stderr
    return folder / "data"


def blocks(folder):
    """litdata cuts each chunk by itself, and drops what is left of it."""
    tokens, found = np.concatenate(list(open_dataset(folder))).tolist(), []
    for chunk in json.loads((folder / "index.json").read_text())["chunks"]:
        own, tokens = tokens[: chunk["dim"]], tokens[chunk["dim"] :]
        found += [tuple(own[at : at + BLOCK]) for at in range(0, len(own) - BLOCK + 1, BLOCK)]
    return found


def rows(loader):
    return [tuple(row) for batch in loader for row in batch.long().tolist()]


def connected(data, workers, batch_size):
    module = TinyLlama(data, num_workers=workers)
    module.connect(batch_size=batch_size, max_seq_length=BLOCK - 1)
    module.prepare_data()
    return module


def test_validation_gives_every_block(data):
    found = rows(connected(data, 0, 1).val_dataloader())
    assert sorted(found) == sorted(blocks(data / "slimpajama/val"))
    assert len(found) > 50


@pytest.mark.parametrize("workers", [0, 2])
def test_training_mixes_blocks_of_both_datasets(data, workers):
    found = rows(connected(data, workers, 4).train_dataloader())
    web, code = blocks(data / "slimpajama/train"), blocks(data / "starcoder")
    assert len(found) > 300
    assert Counter(found) <= Counter(web + code)
    assert sum(map(set(web).__contains__, found)) / len(found) == pytest.approx(0.69, abs=0.1)
