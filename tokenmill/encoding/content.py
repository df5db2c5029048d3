"""What an example says, in a form that does not depend on its file's types or on a tokenizer."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from tokenmill.batch import KEPT, Batch
from tokenmill.cells import TEXT
from tokenmill.encoding.chat import ChatError
from tokenmill.encoding.chat.messages import read_messages
from tokenmill.encoding.examples import TEMPLATE_KEYS
from tokenmill.ragged import Ragged

_EXAMPLE_COLUMNS = (*TEMPLATE_KEYS, "messages", "input_ids")


def content_columns(batch: Batch) -> list[str]:
    """Kept columns count only where a formatted batch has nothing else."""
    present = batch.rows.schema.names
    names = [name for name in _EXAMPLE_COLUMNS if name in present]
    return names or sorted(name for name in present if name.startswith(KEPT))


def cell_bytes(batch: Batch, name: str) -> Iterator[Any]:
    if name == "messages":
        return map(_chat_bytes, batch.values(name))
    return _views(batch.rows[name])


def identities(batch: Batch) -> NDArray[np.uint64]:
    """Three numbers for each example: a 128-bit hash of what it says, and one of how it is trained.

    A prompt with its completion says the same as their joined text.
    """
    names, present = content_columns(batch), batch.rows.schema.names
    if not len(batch):
        return np.empty((0, 3), np.uint64)
    if names == ["prompt", "completion"]:
        texts = [batch.rows[name].cast(TEXT).fill_null("") for name in names]
        joined = pc.binary_join_element_wise(*texts, pa.scalar("", TEXT))
        names, cells, manner = ["text"], [_views(joined)], ["prompt"]
    else:
        cells = [cell_bytes(batch, name) for name in names]
        manner = [name for name in ("mask", "tools", "train_on") if name in present]
    digests: list[Iterator[bytes]] = [map(xxhash.xxh3_128_digest, each) for each in cells]
    if names != ["text"]:  # so that ids never equal a text of the same bytes
        kind = " ".join(names).encode()
        digests = [(xxhash.xxh3_128_digest(kind + b"".join(d)) for d in zip(*digests, strict=True))]
    variants = [0] * len(batch)
    for name in manner:
        variants = list(map(xxhash.xxh3_64_intdigest, _views(batch.rows[name]), variants))
    content = np.frombuffer(b"".join(digests[0]), "<u8").reshape(-1, 2)
    return np.column_stack([content, np.array(variants, np.uint64)])


def _chat_bytes(messages: Any) -> bytes:
    """The same for every way of writing one conversation."""
    with suppress(ChatError, RecursionError):  # Tokenize reports those
        messages = read_messages(messages)
    return json.dumps(messages, sort_keys=True, default=str).encode()


def _views(column: pa.Array) -> Iterator[Any]:
    if pa.types.is_nested(column.type):
        ids = Ragged.of_column(column)
        data, bounds = ids.values.astype("<i8").data, ids.bounds
    else:
        text = getattr(column, "storage", column).cast(TEXT)
        text = text.fill_null("") if text.null_count else text
        _, offsets, content = text.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
        data = memoryview(content or b"")
    return (data[start:stop] for start, stop in pairwise(bounds.tolist()))
