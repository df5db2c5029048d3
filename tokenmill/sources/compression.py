"""Decompress a stream in bounded memory, and never mistake a cut-off file for a whole one."""

import re
from collections.abc import Iterator
from typing import BinaryIO

import zstandard

from tokenmill.errors import TokenmillError

PIECE_BYTES = 1 << 20
COMPRESSED_NAME = re.compile(r"\.(zstd?)\Z", re.IGNORECASE)
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable one
# zstandard cannot cap what one call returns; this much input expands to 64 MiB at most.
_ZSTD_FEED_BYTES = 2048


class DamagedFileError(TokenmillError):
    def __init__(self, path: str, cause: str = "") -> None:
        super().__init__(f"{path}: {cause}. Download or copy the file again." if cause else path)
        self.cause = cause


def is_compressed(stream: BinaryIO) -> bool:
    """Told by content, since names mislead."""
    stream.seek(0)
    head = stream.read(8)
    stream.seek(0)
    return bool(_ZSTD.match(head))


def plain_pieces(stream: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: stream.read(PIECE_BYTES), b"")


def decompressed_pieces(stream: BinaryIO, path: str) -> Iterator[bytes]:
    if not is_compressed(stream):
        yield from plain_pieces(stream)
        return
    try:
        yield from _gathered(_zstd_pieces(stream))
    except EOFError:
        raise DamagedFileError(path, "the archive is truncated") from None
    except zstandard.ZstdError as error:
        raise DamagedFileError(path, f"the archive is corrupt ({error})") from None


def _zstd_pieces(stream: BinaryIO) -> Iterator[bytes]:
    # zstandard's own reader ends silently on a truncated file.
    context = zstandard.ZstdDecompressor(max_window_size=2**31)
    frame = None
    while data := stream.read(_ZSTD_FEED_BYTES):
        while data:
            frame = frame or context.decompressobj()
            yield frame.decompress(data)
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError


def _gathered(pieces: Iterator[bytes]) -> Iterator[bytes]:
    pending: list[bytes] = []
    size = 0
    for piece in pieces:
        pending.append(piece)
        size += len(piece)
        if size >= PIECE_BYTES:
            yield b"".join(pending)
            pending, size = [], 0
    if size:
        yield b"".join(pending)
