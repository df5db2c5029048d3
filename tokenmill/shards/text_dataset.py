"""Open a dataset that may hold text, for the commands that need none of its tokens."""

from tokenmill.shards.dataset import Shards
from tokenmill.shards.index import INDEX, read_named_by_digest
from tokenmill.shards.text_layout import read_text_index
from tokenmill.storage import Folder


def open_stored(folder: Folder) -> Shards:
    """The chunks of a dataset of text are its files, and cannot be opened as chunks of tokens."""
    has_tokens = folder.read(INDEX, 0, 1) is not None
    return Shards(folder, None if has_tokens else read_text_index(folder))


def read_text_file(shards: Shards, number: int) -> bytes:
    """Read one of the data files, and check it against its name."""
    return read_named_by_digest(shards.folder, shards.index.chunks[number].filename)
