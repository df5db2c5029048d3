"""Check every byte of a dataset, and that its ledger adds up."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tokenmill.errors import TokenmillError
from tokenmill.shards.dataset import Shards
from tokenmill.shards.index import INDEX, Metadata, damaged, read_named_by_digest
from tokenmill.shards.inputs import read_inputs
from tokenmill.shards.layout import side_name

_THREADS = 8


def find_damage(shards: Shards) -> Iterator[str]:
    """One message for each damaged file."""
    checks: list[Callable[[], object]] = [
        partial(_check_chunk, shards, number) for number in range(len(shards.index.chunks))
    ]
    if metadata := shards.index.tokenmill:
        checks += [partial(_check_index, shards, metadata)]
        checks += [partial(read_inputs, shards.folder, metadata)]
        if tokenizer := metadata.content.tokenizer:
            checks += [partial(read_named_by_digest, shards.folder, tokenizer.file)]
    with ThreadPoolExecutor(_THREADS) as threads:
        yield from filter(None, threads.map(_failure, checks))


def _failure(check: Callable[[], object]) -> str | None:
    try:
        check()
    except TokenmillError as error:
        return str(error)
    return None


def _check_index(shards: Shards, metadata: Metadata) -> None:
    ledger, path = metadata.ledger, shards.folder.file(INDEX)
    counted = (shards.documents, shards.documents, shards.tokens)
    if (ledger.rows_left, ledger.documents, ledger.tokens) != counted:
        raise damaged(path, "its ledger does not add up")


def _check_chunk(shards: Shards, number: int) -> None:
    chunk = shards.open_chunk(number)
    for name in chunk.head.arrays:
        chunk.read(name)
    _ = chunk.bounds
    if shards.index.tokenmill is None:
        return
    entry, folder = chunk.entry, shards.folder
    side_arrays = [spec for spec in chunk.head.arrays.values() if spec.file == "side"]
    side_bytes = entry.head_bytes + sum(spec.nbytes + -spec.nbytes % 8 for spec in side_arrays)
    for name, size in {
        entry.filename: entry.chunk_bytes,
        side_name(entry.filename): side_bytes,
    }.items():
        info = folder.place.info(folder.file(name))
        if info is None or info.size != size:
            raise damaged(folder.file(name), f"it is not {size:,} bytes long")
