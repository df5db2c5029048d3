"""Your own step between tokenmill's: drop short documents, and have the ledger count them.

Usage: python examples/custom_filter.py INPUT TOKENIZER OUTPUT
"""

import sys

import apache_beam as beam
import pyarrow.compute as pc

from tokenmill.runners import LocalRunner
from tokenmill.transforms import Batch, Format, Read, Tokenize, WriteChunks


def drop_short(batch: Batch) -> Batch:
    long_enough = pc.greater_equal(pc.utf8_length(batch.rows["text"]), 20)
    return batch.filter(long_enough, reason="too_short")


inputs, tokenizer, output = sys.argv[1:]
with beam.Pipeline(LocalRunner()) as pipeline:
    _ = (
        pipeline
        | Read(inputs)
        | Format("{title}\n{text}")
        | beam.Map(drop_short)
        | Tokenize(tokenizer)
        | WriteChunks(output)
    )
