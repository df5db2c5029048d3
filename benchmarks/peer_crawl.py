"""Filters, decontamination, near-dedup and tokenizing in datatrove, in an environment of its own.

Usage: python -m benchmarks.peer_crawl INPUT_FOLDER TEST_SET_JSONL TOKENIZER_JSON OUTPUT_FOLDER
"""

import json
import sys
from pathlib import Path

import numpy as np
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import decont, dedup, filters
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter

TASKS = 2


def write_index(test_set, folder, config):
    """Its own indexer takes only lighteval's tasks, so this calls the part that hashes."""
    decont.NGramsDecontIndexer._requires_dependencies = []
    indexer = decont.NGramsDecontIndexer(folder, config=config)
    items = (json.loads(line)["text"] for line in Path(test_set).read_text().splitlines())
    hashes = [each for item in items for each in indexer.compute_hashes(item)]
    Path(folder).mkdir(parents=True, exist_ok=True)
    np.array(hashes, config.hash_config.np_descr).tofile(f"{folder}/evals.index.hashes")


def main(inputs, test_set, tokenizer, output):
    overlap, minhash = decont.NGramsDecontConfig(n_grams=13), dedup.MinhashConfig()
    write_index(test_set, f"{output}/index", overlap)
    cleaning = [
        JsonlReader(inputs, id_key="url"),
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
        decont.NGramsDecontFilter(f"{output}/index", overlap),
        JsonlWriter(f"{output}/clean", compression=None),
        dedup.MinhashDedupSignature(f"{output}/signatures", minhash),
    ]
    buckets = dedup.MinhashDedupBuckets(f"{output}/signatures", f"{output}/pairs", config=minhash)
    clusters = dedup.MinhashDedupCluster(f"{output}/pairs", f"{output}/remove", config=minhash)
    tokenizing = [
        JsonlReader(f"{output}/clean"),
        dedup.MinhashDedupFilter(f"{output}/remove"),
        DocumentTokenizer(
            f"{output}/tokens", tokenizer, eos_token="<|endoftext|>", shuffle_documents=False
        ),
    ]
    stages = [(cleaning, TASKS), ([buckets], minhash.num_buckets), ([clusters], 1)]
    for number, (steps, tasks) in enumerate([*stages, (tokenizing, TASKS)]):
        logs = f"{output}/logs/{number}"
        LocalPipelineExecutor(steps, tasks=tasks, workers=2, logging_dir=logs).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
