"""Cut a file of lines into segments.

Segment `n` holds the lines that start in bytes `n * batch_bytes` to `(n + 1) * batch_bytes` of the
decompressed file. So workers can share a file, by seeking or by skipping, with the same result.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO

from tokenmill.errors import TokenmillError
from tokenmill.sources.compression import decompressed_pieces, is_compressed, plain_pieces
from tokenmill.sources.files import InputFile
from tokenmill.sources.segment import ReadRules, Segment, Share

MAX_RECORD_BYTES = 256 << 20
_MOST_BYTES_TO_COUNT = 4 << 30  # beyond this, finding a line's number would delay the error

LineParser = Callable[[list[bytes], Segment], None]


def read_lines(
    file: InputFile, rules: ReadRules, share: Share, parse: LineParser
) -> Iterator[Segment]:
    with file.place.open(file.info) as stream:
        reader = _LineReader(file, rules, stream, parse)
        if is_compressed(stream) or file.info.size <= rules.batch_bytes:
            yield from reader.by_skipping(share)
        else:
            yield from reader.by_seeking(share)


class _LineReader:
    def __init__(
        self, file: InputFile, rules: ReadRules, stream: BinaryIO, parse: LineParser
    ) -> None:
        self._file, self._rules, self._stream, self._parse = file, rules, stream, parse

    def by_skipping(self, share: Share) -> Iterator[Segment]:
        pieces = decompressed_pieces(self._stream, self._file.info.path)
        segment, stored_start = self._segment(0), 0
        for position, block in self._blocks(pieces, 0):
            number = position // self._rules.batch_bytes
            if number != segment.number:
                stored_end = self._stream.tell()
                segment.following, segment.stored_bytes = number, stored_end - stored_start
                if segment.number in share:
                    yield segment
                segment, stored_start = self._segment(position), stored_end
            if number in share:
                self._add(segment, block)
        segment.stored_bytes = self._file.info.size - stored_start
        if segment.number in share:
            yield segment

    def by_seeking(self, share: Share) -> Iterator[Segment]:
        step, size = self._rules.batch_bytes, self._file.info.size
        for number in range(share.lane, -(-size // step), share.lanes):
            if number in share and (segment := self._seek(number)):
                yield segment

    def _seek(self, number: int) -> Segment | None:
        step = self._rules.batch_bytes
        start = self._stream.seek(max(0, number * step - 1))
        pieces = plain_pieces(self._stream)
        if number:
            for piece in pieces:
                end = piece.find(b"\n") + 1
                start += end or len(piece)
                if end or start >= (number + 1) * step:
                    pieces = chain([piece[end:]], pieces)
                    break
        if start >= min((number + 1) * step, self._file.info.size):
            return None  # all of this range lies inside an earlier line
        segment = self._segment(start)
        for position, block in self._blocks(pieces, start):
            if position // step != number:
                segment.following = position // step
                break
            self._add(segment, block)
        segment.stored_bytes = segment.size
        return segment

    def _segment(self, position: int) -> Segment:
        number = position // self._rules.batch_bytes
        return Segment(self._rules, number, partial(_locate, self._file, position))

    def _add(self, segment: Segment, block: bytes) -> None:
        lines = io.BytesIO(block).readlines()
        self._parse(lines, segment)
        segment.length += len(lines)
        segment.size += len(block)

    def _blocks(self, pieces: Iterable[bytes], position: int) -> Iterator[tuple[int, bytes]]:
        """Runs of whole lines that all start in the same segment, each with its position."""
        step = self._rules.batch_bytes
        for block in self._whole_lines(pieces, position):
            start = 0
            while start < len(block):
                room = step - position % step
                stop = block.find(b"\n", start + room - 1) + 1 or len(block)
                yield position, block[start:stop]
                position, start = position + stop - start, stop

    def _whole_lines(self, pieces: Iterable[bytes], position: int) -> Iterator[bytes]:
        pending: list[bytes] = []
        pending_bytes = 0
        for piece in pieces:
            end = piece.rfind(b"\n") + 1
            if end:
                block = b"".join([*pending, memoryview(piece)[:end]])
                pending, pending_bytes, position = [], 0, position + len(block)
                yield block
            pending.append(piece[end:])
            pending_bytes += len(piece) - end
            if pending_bytes > MAX_RECORD_BYTES:
                raise TokenmillError(
                    f"{_locate(self._file, position, 0)}: the line passes the limit of "
                    f"{MAX_RECORD_BYTES >> 20} MiB. Put one record on each line."
                )
        if pending_bytes:
            yield b"".join(pending)


def _locate(file: InputFile, position: int, row: int) -> str:
    """Earlier lines are counted only now, since only an error needs their number."""
    if position > _MOST_BYTES_TO_COUNT:
        return f"{file.info.path}, line {row + 1} counted from byte {position}"
    if position:
        with file.place.open(file.info) as stream:
            for piece in decompressed_pieces(stream, file.info.path):
                row += piece.count(b"\n", 0, position)
                position -= len(piece)
                if position <= 0:
                    break
    return f"{file.info.path}, line {row + 1}"
