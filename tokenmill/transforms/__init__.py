"""Beam transforms over large batches: `Read | Format | Split | Tokenize | Pack | WriteChunks`."""

from tokenmill.batch import Batch
from tokenmill.transforms.encode import Format, LimitLength, Pack, Split, Tokenize
from tokenmill.transforms.read import BatchRows, Read
from tokenmill.transforms.write import WriteChunks

__all__ = [
    "Batch",
    "BatchRows",
    "Format",
    "LimitLength",
    "Pack",
    "Read",
    "Split",
    "Tokenize",
    "WriteChunks",
]
