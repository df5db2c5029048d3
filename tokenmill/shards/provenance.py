"""Find the file and row that a stored document came from."""

from bisect import bisect_right
from itertools import accumulate
from typing import NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from tokenmill.shards.chunk import Chunk
from tokenmill.shards.dataset import Shards
from tokenmill.shards.index import Metadata, damaged
from tokenmill.shards.inputs import read_inputs
from tokenmill.shards.raw import RawRow, RawSource


class SourceRow(TypedDict):
    source: int | None  # its place in the recipe, from 1
    hub: str | None
    file: str | None
    row: int | None  # from 1
    name: NotRequired[str]  # with those of the sources that it passed through, as in `best > web`


NO_ORIGIN = SourceRow(source=None, hub=None, file=None, row=None)  # litdata records none


class Provenance:
    def __init__(self, shards: Shards, metadata: Metadata) -> None:
        self._inputs = inputs = read_inputs(shards.folder, metadata)
        self._path = shards.folder.file(metadata.inputs)
        self._records = {record.source: record for record in inputs.sources}
        self._file_bounds = [0, *accumulate(file.rows for file in inputs.files)]
        if len(inputs.first_rows) != len(shards.index.chunks):
            raise damaged(self._path, "it disagrees with index.json about the chunks")

    def origins(self, number: int, chunk: Chunk, first: int, end: int) -> list[SourceRow]:
        """Give the origin of each of these documents of a chunk."""
        rows = self._rows(number, chunk, first, end).tolist()
        return [self._origin(row, chunk, at) for at, row in enumerate(rows, first)]

    def sources(self, number: int, chunk: Chunk) -> NDArray[np.int64]:
        """Give the source of each of a chunk's documents, from 0."""
        rows = self._rows(number, chunk, 0, chunk.entry.chunk_size)
        files = np.searchsorted(self._file_bounds, rows, side="right") - 1
        return np.array([file.source for file in self._inputs.files], np.int64)[files]

    def _rows(self, number: int, chunk: Chunk, first: int, end: int) -> NDArray[np.int64]:
        stored = chunk.read("rows", first, end)
        if self._inputs.first_rows[number] + int(stored.max()) >= self._file_bounds[-1]:
            raise damaged(self._path, "it lists too few rows")
        return stored.astype(np.int64) + self._inputs.first_rows[number]

    def _origin(self, row: int, chunk: Chunk, document: int) -> SourceRow:
        at = bisect_right(self._file_bounds, row) - 1  # passes over files without rows
        file = self._inputs.files[at]
        record = self._records[file.source]
        found = RawRow(RawSource(hub=record.hub), file.path, row - self._file_bounds[at] + 1)
        if record.raw:
            raw_row = int(chunk.read("raw_rows", document, document + 1)[0])
            if not 0 <= raw_row < record.raw.bounds[-1]:
                raise damaged(self._path, "it lists too few raw rows")
            found = record.raw.locate(raw_row)
        origin = SourceRow(
            source=file.source + 1, hub=found.source.hub, file=found.path, row=found.row
        )
        if names := [*([record.name] if record.name else []), *found.source.names]:
            origin["name"] = " > ".join(names)
        return origin


def origin_text(origin: SourceRow) -> str:
    if origin["file"] is None:
        return "origin not recorded"
    about = ", ".join(filter(None, [origin.get("name"), origin["hub"]]))
    source = f"source {origin['source']} ({about})" if about else f"source {origin['source']}"
    return f"{source}, {origin['file']}, row {origin['row']}"
