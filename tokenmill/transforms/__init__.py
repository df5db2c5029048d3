"""Beam transforms over large batches: `Read | Format | Tokenize | WriteChunks`."""

from tokenmill.batch import Batch
from tokenmill.transforms.encode import Format, Tokenize
from tokenmill.transforms.read import BatchRows, Read
from tokenmill.transforms.write import WriteChunks

__all__ = ["Batch", "BatchRows", "Format", "Read", "Tokenize", "WriteChunks"]
