"""Write a batch as chunks. Writing it twice, even at once, leaves the same bytes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.batch import ROW, Batch, row_numbers
from tokenmill.errors import TokenmillError
from tokenmill.hashing import digest, fingerprint
from tokenmill.ragged import Ragged, runs
from tokenmill.shards.index import Content, read_named_by_digest
from tokenmill.shards.layout import encode_chunk, side_name
from tokenmill.shards.ledger import Ledger
from tokenmill.shards.workspace import Output, Part, Receipt, Workspace, Written
from tokenmill.storage import Folder

DEFAULT_CHUNK_TOKENS = 2**23
MOST_CHUNK_TOKENS = 2**28  # keeps a chunk under the format's 4 GiB
_SMALLEST_SHARE = 32  # of `chunk_tokens`; less becomes a part


class Merge(NamedTuple):
    """Neighbouring parts that become one chunk."""

    key: str
    split: str
    parts: list[tuple[Part, int]]  # each with its batch's first row, counted from the first's


def batch_bytes_for(chunk_tokens: int) -> int:
    """About a chunk's worth of text, so that chunks can be cut from one batch."""
    return min(max(4 * chunk_tokens, 1 << 20), 1 << 28)


def write_batch(batch: Batch, workspace: Workspace, chunk_tokens: int) -> Receipt:
    if batch.content is None:
        raise TokenmillError("WriteChunks needs token ids. Put Tokenize before it.")
    if batch.tokenizer and (info := batch.content.tokenizer):
        workspace.keep_tokenizer(info.file, batch.tokenizer)
    row_numbers(batch)
    files = list(_write_rows(batch, batch.content, workspace, chunk_tokens)) if len(batch) else []
    tokens = sum(f.tokens if isinstance(f, Part) else f.entry.dim or 0 for f in files)
    # A user's own step may have changed the rows without telling the ledger.
    surplus = len(batch) - batch.ledger.rows_left
    ledger = batch.ledger + Ledger(
        documents=len(batch),
        tokens=tokens,
        rows_added=max(surplus, 0),
        dropped={"filtered": max(-surplus, 0)},
    )
    origin = batch.origin
    receipt = Receipt(
        key=(*batch.key,),
        unit=origin.unit,
        following=origin.following,
        units_in_source=origin.units_in_source,
        stored_bytes=origin.stored_bytes,
        spans=[(span.name, span.rows) for span in origin.spans],
        problems=list(origin.problems),
        content=batch.content,
        splits={"": Output(ledger, files)},
    )
    workspace.write_receipt(receipt)
    return receipt


def write_merge(merge: Merge, workspace: Workspace) -> tuple[str, Written]:
    tables = []
    for part, first_row in merge.parts:
        data = read_named_by_digest(workspace.parts, part.filename)
        rows = pa.ipc.open_stream(data).read_next_batch()
        numbers = rows[ROW].to_numpy().astype(np.uint64) + np.uint64(first_row)
        tables.append(rows.set_column(rows.schema.get_field_index(ROW), ROW, pa.array(numbers)))
    folder = workspace.output / merge.split
    return merge.key, _write_chunk(folder, merge.key, pa.concat_batches(tables))


def _write_rows(
    batch: Batch, content: Content, workspace: Workspace, chunk_tokens: int
) -> Iterator[Written | Part]:
    ids = _checked_ids(batch, content)
    rows = pa.record_batch({ROW: row_numbers(batch), "input_ids": ids.to_column()})
    for ordinal, (start, stop) in enumerate(runs(ids.bounds, chunk_tokens)):
        tokens = int(ids.bounds[stop] - ids.bounds[start])
        if tokens >= chunk_tokens // _SMALLEST_SHARE:
            yield _write_chunk(workspace.output, fingerprint(batch.key, ordinal), rows[start:stop])
        else:
            yield _write_part(workspace, rows[start:stop], tokens)


def _checked_ids(batch: Batch, content: Content) -> Ragged:
    """A user's step may have replaced the ids with another type of integer."""
    ids = Ragged.of_column(batch.rows["input_ids"])
    if ids.values.dtype == content.dtype:
        return ids
    limit = content.tokenizer.vocab_size if content.tokenizer else np.iinfo(content.dtype).max + 1
    if ids.values.dtype.kind not in "iu" or ((ids.values < 0) | (ids.values >= limit)).any():
        raise TokenmillError(f"A step after Tokenize made ids outside 0 to {limit - 1}.")
    return Ragged(ids.values.astype(content.dtype), ids.bounds)


def _write_part(workspace: Workspace, rows: pa.RecordBatch, tokens: int) -> Part:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    data = sink.getvalue().to_pybytes()
    part = Part(f"part-{digest(data)}.arrow", rows.num_rows, tokens, len(data))
    workspace.parts.write(part.filename, data)
    return part


def _write_chunk(folder: Folder, key: str, rows: pa.RecordBatch) -> Written:
    ids = Ragged.of_column(rows["input_ids"])
    numbers = rows[ROW].to_numpy()
    narrowest = np.uint32 if numbers.max() < 2**32 else np.uint64
    chunk = encode_chunk(key, ids.values, ids.bounds, {"rows": numbers.astype(narrowest)})
    folder.write(side_name(chunk.entry.filename), *chunk.side_parts)
    folder.write(chunk.entry.filename, *chunk.bin_parts)
    return Written(chunk.entry, sum(map(len, chunk.side_parts)))
