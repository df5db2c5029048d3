"""Start from an ordinary PCollection of dicts, such as any of Beam's own readers gives.

Usage: python examples/from_dicts.py TOKENIZER OUTPUT
"""

import sys

import apache_beam as beam

from tokenmill.runners import LocalRunner
from tokenmill.transforms import BatchRows, Format, Tokenize, WriteChunks

tokenizer, output = sys.argv[1:]
with beam.Pipeline(LocalRunner()) as pipeline:
    _ = (
        pipeline
        | beam.Create(range(100))
        | beam.Map(lambda n: {"number": n, "square": n * n})
        | BatchRows()
        | Format("{number} squared is {square}.")
        | Tokenize(tokenizer)
        | WriteChunks(output)
    )
