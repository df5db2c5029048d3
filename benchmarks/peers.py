"""The same job done in other ways, each with 2 workers and tokenizers 1.x.

Usage: python -m benchmarks.peers bare|litdata|datasets INPUT_FOLDER TOKENIZER_JSON OUTPUT_FOLDER
"""

import io
import multiprocessing
import os
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import orjson
import tokenizers
import zstandard

WORKERS = 2
EOS = np.array([50256])


@cache
def compiled(path):
    tokenizers.set_max_threads(1)
    return tokenizers.Tokenizer.from_file(path).compile()


def encoded_batches(path, tokenizer):
    with open(path, "rb") as packed:
        stream = io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(packed), 1 << 20)
        while lines := stream.readlines(1 << 20):
            texts = [orjson.loads(line)["text"] for line in lines]
            encodings = compiled(tokenizer).encode_batch(
                texts, add_special_tokens=False, encode_special_tokens=True
            )
            yield [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]


def write_bare(path, tokenizer, output):
    with open(Path(output, Path(path).name + ".bin"), "wb") as file:
        for batch in encoded_batches(path, tokenizer):
            parts = [part for ids in batch for part in (ids, EOS)]
            file.write(np.concatenate(parts, dtype=np.uint16, casting="unsafe"))


def bare(files, tokenizer, output):
    """No index, no checks, no framework: the limit for this library on these cores."""
    os.makedirs(output)
    with multiprocessing.Pool(WORKERS) as pool:
        pool.map(partial(write_bare, tokenizer=tokenizer, output=output), files, chunksize=1)


def documents(path, tokenizer):
    for batch in encoded_batches(path, tokenizer):
        for ids in batch:
            yield np.concatenate([ids, EOS], dtype=np.uint16, casting="unsafe")


def litdata(files, tokenizer, output):
    from litdata import TokensLoader, optimize

    optimize(
        partial(documents, tokenizer=tokenizer),
        files,
        output_dir=output,
        chunk_size=2**23,
        item_loader=TokensLoader(),
        num_workers=WORKERS,
    )


def id_column(texts, tokenizer):
    encodings = compiled(tokenizer).encode_batch(
        texts, add_special_tokens=False, encode_special_tokens=True
    )
    pairs = ([np.from_dlpack(encoding.ids_dlpack), EOS] for encoding in encodings)
    return {"input_ids": [np.concatenate(p, dtype=np.uint16, casting="unsafe") for p in pairs]}


def datasets_map(files, tokenizer, output):
    """The result is its cache file, so nothing is saved a second time."""
    from datasets import load_dataset

    rows = load_dataset("json", data_files=files, split="train", cache_dir=output, num_proc=WORKERS)
    rows.map(
        partial(id_column, tokenizer=tokenizer),
        input_columns="text",
        remove_columns=rows.column_names,
        batched=True,
        num_proc=WORKERS,
    )


if __name__ == "__main__":
    peer, inputs, tokenizer_file, output_folder = sys.argv[1:]
    paths = sorted(map(str, Path(inputs).iterdir()))
    peers = {"bare": bare, "litdata": litdata, "datasets": datasets_map}
    peers[peer](paths, tokenizer_file, output_folder)
