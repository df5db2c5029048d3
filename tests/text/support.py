"""Build datasets of text, and read them back with other people's readers."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support.datasets import build

both_formats = pytest.mark.parametrize("store", ["parquet", "jsonl"])


def build_text(output, *sources, store="parquet", **settings):
    return build(output, *sources, tokenizer=None, store=store, **settings)


def data_files(folder):
    return sorted(path for path in Path(folder).iterdir() if path.name[0] != "." and path.is_file())


def rows_in(folder):
    """As a reader finds them who takes every visible file, in the order of their names."""
    rows = []
    for path in data_files(folder):
        if path.suffix == ".parquet":
            rows += pq.read_table(path).to_pylist()
        else:
            rows += map(json.loads, path.read_bytes().splitlines())
    return rows


def texts_in(folder):
    return [row["text"] for row in rows_in(folder)]


def loaded(tmp_path, *arguments, **options):
    """The rows of each split, as `datasets` gives them."""
    import datasets

    splits = datasets.load_dataset(*map(str, arguments), cache_dir=tmp_path / "cache", **options)
    return {name: split.to_list() for name, split in splits.items()}
