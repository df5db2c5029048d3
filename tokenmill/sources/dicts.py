"""Batches from rows that arrive in no particular order, as those of a PCollection do."""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import xxhash

from tokenmill.batch import Batch, BatchKey, Origin
from tokenmill.cells import to_json
from tokenmill.errors import TokenmillError
from tokenmill.sources.files import InputFile
from tokenmill.sources.read import assemble
from tokenmill.sources.rules import ReadRules
from tokenmill.sources.segment import Reading, Segment
from tokenmill.storage import FileInfo
from tokenmill.storage.local import LocalPlace
from tokenmill.wording import excerpt


def encode_row(row: Mapping[str, Any]) -> bytes:
    if not isinstance(row, Mapping):
        raise TokenmillError(f"BatchRows takes dicts, but got {excerpt(row)}.")
    return to_json(dict(sorted(row.items()))).encode(errors="surrogatepass")


def bucket_of(row: bytes, buckets: int) -> int:
    return xxhash.xxh3_64_intdigest(row) * buckets >> 64


def batch_of_bucket(
    bucket: int, rows: Iterable[bytes], buckets: int, source: int, rules: ReadRules
) -> Batch:
    """Ordered by a hash of the content: the only order that every runner agrees on."""
    ordered = sorted(rows, key=lambda row: (xxhash.xxh3_64_intdigest(row), row))
    name = f"bucket-{bucket:08d}"
    file = InputFile(name, FileInfo(name, 0, ""), LocalPlace())  # only its name is used
    segment = Segment(Reading(file, rules), 0, 0, partial(_locate, name), length=len(ordered))
    segment.add_rows([json.loads(row) for row in ordered], range(len(ordered)))
    origin = Origin((), None, name, buckets, sum(map(len, ordered)), rules.max_bad_rows)
    return assemble(BatchKey(source, 0, name, 0), origin, [segment])


def _locate(name: str, row: int) -> str:
    return f"{name} of the PCollection, row {row + 1}"
