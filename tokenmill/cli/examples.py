"""The first examples of a stored dataset, for `tokenmill inspect`."""

from collections.abc import Iterator
from contextlib import suppress

from tokenmill.encoding.display import Decode, example_text, ids_as_text, legend
from tokenmill.shards.dataset import Shards
from tokenmill.shards.index import read_named_by_digest
from tokenmill.shards.samples import read_column, read_mask


def first_examples(shards: Shards, count: int, colour: bool) -> Iterator[str]:
    metadata = shards.index.tokenmill
    decode, has_masks = _decoder(shards) if count else ids_as_text, False
    for document in range(min(count, shards.documents)):
        number, within = shards.locate(document)
        chunk = shards.chunk(number)
        start, stop = chunk.bounds[within : within + 2].tolist()
        has_masks = "mask" in chunk.head.arrays
        mask = read_mask(chunk, start, stop).tolist() if has_masks else None
        columns = {
            name: _plain(read_column(chunk, name, column, within, within + 1)[0])
            for name, column in (metadata.columns if metadata else {}).items()
        }
        ids = chunk.read("tokens", start, stop).tolist()
        yield f"{f'example {document}':<11}{example_text(ids, mask, columns, decode, colour)}"
    if has_masks:
        yield legend(colour)


def _decoder(shards: Shards) -> Decode:
    if shards.index.content and shards.index.content.tokenizer:
        with suppress(ModuleNotFoundError):  # as on a training machine
            from tokenmill.encoding.engine import compile_engine

            definition = read_named_by_digest(shards.folder, shards.index.content.tokenizer.file)
            return compile_engine(definition).decode
    return ids_as_text


def _plain(cell: object) -> object:
    if isinstance(cell, list):
        return list(map(_plain, cell))
    return cell.tolist() if hasattr(cell, "tolist") else cell
