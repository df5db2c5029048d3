"""A job's compressed copy of its tokenizer, from which workers load it and each split gets one."""

import zstandard

from tokenmill.hashing import digest
from tokenmill.shards.index import damaged
from tokenmill.storage import Folder


def keep_tokenizer(folder: Folder, name: str, compressed: bytes) -> None:
    if folder.place.info(folder.file(f"{name}.zst")) is None:
        folder.write(f"{name}.zst", compressed)


def kept_tokenizer(folder: Folder, name: str) -> bytes:
    try:
        definition = zstandard.decompress(folder.read(f"{name}.zst") or b"")
    except zstandard.ZstdError:
        definition = b""
    if digest(definition) not in name:
        raise damaged(folder.file(f"{name}.zst"), "its checksum does not match")
    return definition
