"""Text as people save it, to UTF-8 with line feeds."""

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import BinaryIO

from tokenmill.errors import TokenmillError
from tokenmill.sources.compression import decompressed_pieces
from tokenmill.sources.segment import Reading
from tokenmill.sources.starts import Starts

MAX_RECORD_BYTES = 256 << 20
BOM = "\ufeff"
NOT_UTF8 = "it is not UTF-8; save the file as UTF-8, or set encoding, such as cp1252"
_ENCODING_OF_START = Starts(
    {
        rb"\xff\xfe\0\0|([^\0]\0\0\0){2}": "utf-32-le",
        rb"\0\0\xfe\xff|(\0\0\0[^\0]){2}": "utf-32-be",
        rb"\xff\xfe|([^\0]\0){2}": "utf-16-le",
        rb"\xfe\xff|(\0[^\0]){2}": "utf-16-be",
        rb"\xef\xbb\xbf": "utf-8",
    }
)


class OverlongLineError(Exception):
    pass


def needs_recoding(start: bytes, reading: Reading) -> bool:
    return _encoding(start, reading) != "utf-8" or _ends_lines_with_returns(start)


def text_pieces(
    stream: BinaryIO, reading: Reading, size: int | None = None, later_size: int | None = None
) -> Iterator[bytes]:
    """The decompressed file as UTF-8. A byte-order mark is left for the format to skip."""
    pieces = decompressed_pieces(stream, reading.path, size, later_size)
    first = next(pieces, b"")
    pieces = chain([first], pieces)
    if (encoding := _encoding(first, reading)) != "utf-8":
        pieces = _recoded(pieces, encoding, reading.path)
    elif not reading.rules.encoding and _has_many_nuls(first):
        raise TokenmillError(
            f"{reading.path} starts with many NUL bytes, as UTF-16 without a byte-order mark does. "
            "Set encoding, such as to utf-16-le or utf-8."
        )
    if _ends_lines_with_returns(first):
        pieces = (piece.replace(b"\r", b"\n") for piece in pieces)
    yield from pieces


def whole_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, in blocks that end where a line does."""
    pending: list[bytes] = []
    pending_bytes = 0
    for piece in pieces:
        if end := piece.rfind(b"\n") + 1:
            yield b"".join([*pending, memoryview(piece)[:end]])
            pending, pending_bytes = [], 0
        pending.append(piece[end:])
        pending_bytes += len(piece) - end
        if pending_bytes > MAX_RECORD_BYTES:
            raise OverlongLineError
    if pending_bytes:
        yield b"".join(pending)


def text_lines(stream: BinaryIO, reading: Reading) -> Iterator[str]:
    """Lines that end in a line feed. Bytes that are not UTF-8 come as lone surrogates."""
    count = 0
    try:
        for block in whole_lines(text_pieces(stream, reading)):
            text = block.decode(errors="surrogateescape")
            lines = io.StringIO(text if count else text.lstrip(BOM), newline=None).readlines()
            yield from lines
            count += len(lines)
    except OverlongLineError:
        raise too_long(f"{reading.path}, line {count + 1}", "line") from None


def too_long(place: str, what: str, remedy: str = "Put one record on each line") -> TokenmillError:
    limit = MAX_RECORD_BYTES >> 20
    return TokenmillError(f"{place}: the {what} passes the limit of {limit} MiB. {remedy}.")


def _encoding(start: bytes, reading: Reading) -> str:
    return _ENCODING_OF_START.find(start) or codecs.lookup(reading.rules.encoding or "utf-8").name


def _has_many_nuls(start: bytes) -> bool:
    return start.find(0, 0, 4096) >= 0 and start.count(0, 0, 4096) > min(len(start), 4096) / 50


def _ends_lines_with_returns(start: bytes) -> bool:
    """As the classic Mac OS did, and Excel's "Macintosh" formats still do."""
    return b"\n" not in start and b"\r" in start[:-3]


def _recoded(pieces: Iterable[bytes], encoding: str, path: str) -> Iterator[bytes]:
    decoder, lines = codecs.getincrementaldecoder(encoding)(), 0
    try:
        for piece in pieces:
            yield (data := decoder.decode(piece).encode())
            lines += data.count(b"\n")
        yield decoder.decode(b"", final=True).encode()
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            lines += error.object[: error.start].decode(encoding, "ignore").count("\n")
        reason = getattr(error, "reason", error)
        raise TokenmillError(
            f"{path}, line {lines + 1}: it is not valid {encoding} ({reason}). "
            "Set encoding to the right one, or save the file as UTF-8."
        ) from None
