"""Hash what an example says, whatever its file's types, its way of writing, or the tokenizer.

Splits follow these hashes, so a change here would move examples from one split to another.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from tokenmill.batch import KEPT, Batch
from tokenmill.cells import TEXT, text_offsets
from tokenmill.encoding.chat.errors import ChatError
from tokenmill.encoding.chat.messages import REPLY, in_one_form, read_messages, read_tools
from tokenmill.encoding.examples import TEMPLATE_KEYS
from tokenmill.errors import TokenmillError
from tokenmill.ragged import Ragged

_EXAMPLE_COLUMNS = (*TEMPLATE_KEYS, "messages", "input_ids")


def identities(batch: Batch) -> NDArray[np.uint64]:
    """Three numbers for each example: a 128-bit hash of what it says, and one of how it is trained.

    A prompt with its completion says the same as their joined text.
    """
    if not len(batch):
        return np.empty((0, 3), np.uint64)
    said, manners = _said_and_manners(batch)
    digests: Iterable[bytes] = map(xxhash.xxh3_128_digest, said.get("text", ()))
    if list(said) != ["text"]:  # with the columns' names, or ids could equal a text
        names, cells = " ".join(said).encode(), zip(*said.values(), strict=True)
        digests = (
            xxhash.xxh3_128_digest(b"".join([names, *map(xxhash.xxh3_128_digest, row)]))
            for row in cells
        )
    found = np.zeros((len(batch), 3), np.uint64)
    found[:, :2] = np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)
    if manners is not None:
        found[:, 2] = [xxhash.xxh3_64_intdigest(each) if each else 0 for each in manners]
    return found


def _said_and_manners(batch: Batch) -> tuple[dict[str, Iterable[Any]], Iterable[Any] | None]:
    """Bytes for each example. Its manner is empty if all of it is trained."""
    rows, present = batch.rows, batch.rows.schema.names
    names = [name for name in _EXAMPLE_COLUMNS if name in present]
    names = names or sorted(name for name in present if name.startswith(KEPT))
    if not names:
        raise TokenmillError("Split found no example to assign. Put Format first.")
    if names == ["prompt", "completion"]:
        texts = [rows[name].cast(TEXT).fill_null("") for name in names]
        joined = pc.binary_join_element_wise(*texts, pa.scalar("", TEXT))
        return {"text": _views(joined)}, _views(texts[0])
    if "messages" in names:
        chats = map(_chat_bytes, *map(batch.values, ["messages", "tools", "train_on"]))
        said, manners = zip(*chats, strict=True)
        return {"messages": said}, manners
    untrained = _untrained(Ragged.of_column(rows["mask"])) if "mask" in present else None
    return {name: _views(rows[name]) for name in names}, untrained


def _untrained(mask: Ragged) -> Iterator[bytes]:
    masks = (mask.values[start:stop] for start, stop in pairwise(mask.bounds.tolist()))
    return (b"" if each.all() else each.tobytes() for each in masks)


def _chat_bytes(messages: Any, tools: Any, train_on: str | None) -> tuple[bytes, bytes]:
    trained = []
    with suppress(ChatError, RecursionError):  # Tokenize reports those
        read = read_messages(messages)
        trained = [int(m.get("weight", 1)) for m in read if m["role"] == REPLY]
        messages, tools = list(map(in_one_form, read)), read_tools(tools)
    return _json(messages), _json([trained, tools, train_on if len(trained) > 1 else None])


def _json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()


def _views(column: pa.Array) -> Iterator[Any]:
    if pa.types.is_nested(column.type):
        ids = Ragged.of_column(column)
        data, bounds = ids.values.astype("<i8").data, ids.bounds
    else:
        text = getattr(column, "storage", column).cast(TEXT)
        text = text.fill_null("") if text.null_count else text
        data, bounds = memoryview(text.buffers()[2] or b""), text_offsets(text)
    return (data[start:stop] for start, stop in pairwise(bounds.tolist()))
