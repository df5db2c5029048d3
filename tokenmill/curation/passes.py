"""Drive a corpus step: one whose decision on a row depends on the rows of other batches.

A first pass leaves each batch's signatures in a scratch file. Groups of those go to the step, which
exchanges what it needs between partitions, for as many rounds as it needs, and names the rows to
drop. That gives a drop list for each batch, which the next pass applies. So only signatures cross
Beam's shuffle. The next pass either reads the input again, or reads the batches from a spool.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from math import ceil
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from tokenmill.batch import Batch, rows_before
from tokenmill.errors import TokenmillError
from tokenmill.hashing import digest
from tokenmill.ragged import bounds_of, runs
from tokenmill.shards.index import damaged
from tokenmill.storage import Folder
from tokenmill.work.exchange import RESULT, Message, Round, message
from tokenmill.work.files import NamedFile, WorkFile, read_work
from tokenmill.work.receipts import (
    BatchReceipt,
    Key,
    Receipts,
    batch_name,
    check_each_arrived_once,
)
from tokenmill.work.spool import read_spool, write_spool
from tokenmill.work.workspace import Workspace

_BYTES_A_TASK = 12 << 20  # of signatures, in a group and on average in a partition
_POSITIONS_A_GROUP = 1 << 32
_SCATTER, _DROP = "scatter", "drop"

Numbers = NDArray[np.uint64]


class Signatures(NamedTuple):
    """The rows of a group of neighbouring batches. Each array has an entry for each row."""

    values: Numbers  # `width` numbers for each row
    positions: Numbers  # These name the rows to `drop`, and rise in the order of the input.
    sources: Numbers
    repeats: Numbers
    is_reference: bool  # Such rows are another dataset's, to compare with, and cannot be dropped.
    partitions: int  # This many make each partition about as large as a group.


class CorpusStep(Protocol):
    @property
    def name(self) -> str:
        """The name of its transform, for messages."""

    @property
    def folder(self) -> str:
        """Where its files lie within the scratch folder. No two steps may share one."""

    @property
    def width(self) -> int: ...

    @property
    def reasons(self) -> tuple[str, ...]:
        """What the ledger calls its drops. If a row is dropped twice, the first of these counts."""

    @property
    def compares_own_rows(self) -> bool:
        """Whether earlier rows of the dataset can make it drop a row. Later ones never may."""

    def signatures(self, batch: Batch) -> Numbers: ...

    def scatter(self, signatures: Signatures) -> Iterable[Message]:
        """Send a group's signatures to the step's own rounds."""

    @property
    def rounds(self) -> Mapping[str, Round]: ...


class SignatureReceipt(BatchReceipt, frozen=True):
    hashes: NamedFile
    folder: str = ""
    spool: NamedFile | None = None
    spans: list[tuple[str, int]] = []  # of a spooled batch: a file's name, and its rows there

    def vouches_for(self, workspace: Workspace) -> list[tuple[Folder, WorkFile]]:
        return [(workspace.scratch / self.folder, f) for f in (self.hashes, self.spool) if f]


class _Group(msgspec.Struct, frozen=True):
    number: int
    batches: list[SignatureReceipt]
    rows_before: list[int]
    partitions: int


def drop(positions: Numbers, reason: int, originals: Numbers | None = None) -> Iterator[Message]:
    """Tell the groups of these rows to drop them. `reason` is an index into the step's own.

    `originals` has the position of the row that each one duplicates.
    """
    groups, within = np.divmod(np.sort(positions), np.uint64(_POSITIONS_A_GROUP))
    for group, start, stop in equal_runs(groups):
        yield message(_DROP, group, (reason, within[start:stop].astype(np.uint32).tobytes()))


def equal_runs(ordered: Numbers) -> Iterator[tuple[int, int, int]]:
    """Yield each value of a sorted array, with the indexes at which it starts and stops."""
    values, starts = np.unique(ordered, return_index=True)
    return zip(values.tolist(), starts.tolist(), [*starts[1:].tolist(), len(ordered)], strict=False)


@dataclass(frozen=True)
class CorpusPass:
    """A corpus step at work in one workspace. Its exchange yields the batches that it spooled."""

    step: CorpusStep
    workspace: Workspace
    spools: bool
    references: Collection[int] = ()  # the sources that are other datasets'
    # These sources are second readings of those, to catch a function that leaves rows to chance.
    rereadings: Mapping[int, int] = field(default_factory=dict)
    # These fields of a batch's origin may have been raised since the batch was spooled.
    limits: Mapping[str, Any] = field(default_factory=dict)

    @property
    def receipts(self) -> Receipts[SignatureReceipt]:
        return Receipts(self._folder / "receipts", SignatureReceipt)

    @property
    def rounds(self) -> dict[str, Round]:
        return {_SCATTER: self._scatter, **self.step.rounds, _DROP: self._write_drop_lists}

    def write(self, batch: Batch) -> SignatureReceipt:
        signatures = self.step.signatures(batch).tobytes()
        own: dict[str, Any] = {"hashes": NamedFile.write(self._folder, "hashes-{}.u64", signatures)}
        if self.spools and batch.key.source not in self.references:
            own["spool"] = write_spool(self._folder, batch)
            own["spans"] = [(span.name, span.rows) for span in batch.origin.spans]
        receipt = SignatureReceipt.of(batch, folder=self.step.folder, **own)
        self.receipts.write(receipt.name, receipt)
        return receipt

    def start(self, receipts: list[SignatureReceipt]) -> Iterator[Message]:
        check_each_arrived_once(receipts, self.step.name)
        hashes = {receipt.key: receipt.hashes for receipt in receipts}
        for again in (receipt for receipt in receipts if receipt.key[0] in self.rereadings):
            if hashes.get((self.rereadings[again.key[0]], *again.key[1:])) != again.hashes:
                raise self._unsteady(again.key)
        receipts = [receipt for receipt in receipts if receipt.key[0] not in self.rereadings]
        before = rows_before((receipt.key, receipt.spans) for receipt in receipts)
        partitions, number = ceil(sum(r.hashes.size for r in receipts) / _BYTES_A_TASK) or 1, 0
        for _, some in groupby(receipts, lambda receipt: receipt.key[0] in self.references):
            batches = list(some)
            for start, stop in runs(bounds_of([r.hashes.size for r in batches]), _BYTES_A_TASK):
                own = batches[start:stop]
                group = _Group(number, own, [before[r.key] for r in own], partitions)
                yield message(_SCATTER, number, group)
                number += 1

    def apply(self, batch: Batch) -> Batch:
        """Drop the rows on the batch's list, once the exchange has ended."""
        name = _drop_list_name(batch.origin.unit, batch.key)
        try:
            signed, marks = zstandard.decompress(read_work(self._folder, name)).split(b"\n", 1)
        except (zstandard.ZstdError, ValueError):
            raise damaged(self._folder.file(name), "it fails its checksum") from None
        if not self.spools and digest(self.step.signatures(batch).tobytes()) not in signed.decode():
            raise self._unsteady(batch.key)
        reasons = np.frombuffer(marks, np.uint8)
        for number, reason in enumerate(self.step.reasons, 1):
            batch, reasons = batch.filter(reasons != number, reason), reasons[reasons != number]
        return batch

    def unspool(self, spooled: tuple[SignatureReceipt, int]) -> Batch:
        """Turn a result of the exchange into its batch, without the rows that are dropped."""
        receipt, before = spooled
        assert receipt.spool is not None
        batch = read_spool(self._folder, receipt.spool, receipt, before)
        return self.apply(replace(batch, origin=replace(batch.origin, **self.limits)))

    @property
    def _folder(self) -> Folder:
        return self.workspace.scratch / self.step.folder

    def _counts(self, group: _Group) -> list[int]:
        return [receipt.hashes.size // (8 * self.step.width) for receipt in group.batches]

    def _scatter(self, groups: Iterable[_Group]) -> Iterator[Message]:
        (group,) = groups
        data = b"".join(receipt.hashes.read(self._folder) for receipt in group.batches)
        values = np.frombuffer(data, np.uint64).reshape(-1, self.step.width)
        positions = np.arange(len(values), dtype=np.uint64) + group.number * _POSITIONS_A_GROUP
        keys = np.array([receipt.key[:2] for receipt in group.batches]).astype(np.uint64)
        sources, repeats = np.repeat(keys, self._counts(group), axis=0).T
        if not (is_reference := group.batches[0].key[0] in self.references):
            yield message(_DROP, group.number, group)
        yield from self.step.scatter(
            Signatures(values, positions, sources, repeats, is_reference, group.partitions)
        )

    def _write_drop_lists(self, contents: Iterable[Any]) -> Iterator[Message]:
        received = list(contents)
        (group,) = (each for each in received if isinstance(each, _Group))
        bounds = bounds_of(self._counts(group))
        reasons = np.zeros(bounds[-1], np.uint8)
        for reason, rows in sorted((each for each in received if each is not group), reverse=True):
            reasons[np.frombuffer(rows, np.uint32)] = reason + 1
        compressor = zstandard.ZstdCompressor(write_checksum=True)
        batches = zip(group.batches, group.rows_before, pairwise(bounds), strict=True)
        for receipt, before, (start, stop) in batches:
            data = b"%s\n%s" % (receipt.hashes.filename.encode(), reasons[start:stop].tobytes())
            self._folder.write(
                _drop_list_name(receipt.unit, receipt.key), compressor.compress(data)
            )
            if self.spools:
                yield message(RESULT, receipt.name, (receipt, before))

    def _unsteady(self, key: Key) -> TokenmillError:
        return TokenmillError(
            f"{key[2]} gave other examples the second time. dedup and exclude read it twice, so a "
            "map function must give the same rows each time: take `rng` for chance. If what it "
            f"reads has changed, delete {self.workspace.root}."
        )


def _drop_list_name(unit: str, key: Key) -> str:
    return f"drops-{batch_name(unit, key)}.zst"
