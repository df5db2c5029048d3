"""Publish a dataset: check that all of it is there, write its index, then clear out the old."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from tokenmill.errors import TokenmillError
from tokenmill.hashing import digest
from tokenmill.shards import assembly
from tokenmill.shards.guard import check_may_write, existing_index
from tokenmill.shards.index import FORMAT_VERSION, INDEX, Index, Metadata, make_index
from tokenmill.shards.layout import DATASET_FILE, side_name
from tokenmill.shards.ledger import Ledger, total
from tokenmill.shards.workspace import (
    OVERWRITING,
    PART_FILE,
    RECEIPT_FILE,
    Build,
    Part,
    Receipt,
    Stock,
    Workspace,
    Written,
)
from tokenmill.shards.write import Merge
from tokenmill.storage import Folder
from tokenmill.storage.local import UNFINISHED

_WORK_FILE = re.compile(rf"tokenizer-[0-9a-f]{{32}}\.json\.zst|{OVERWRITING}")


@dataclass(frozen=True)
class Goal:
    """Where a dataset goes, and what its commit must know beyond the receipts."""

    workspace: Workspace
    chunk_tokens: int
    overwrite: bool
    max_bad_rows: int | None = None
    build: Build = field(default_factory=Build)
    hubs: Mapping[int, str] = field(default_factory=dict)  # `owner/name@commit`, by source


def plan_merges(goal: Goal, receipts: Iterable[Receipt]) -> list[Merge]:
    ordered = assembly.in_order(receipts)
    assembly.check_complete(ordered, goal.max_bad_rows)
    return [
        chunk
        for split in assembly.split_names(ordered)
        for _, chunk in assembly.chunks_of(ordered, split, goal.chunk_tokens)
        if isinstance(chunk, Merge)
    ]


def commit(goal: Goal, receipts: Iterable[Receipt], merged: Mapping[str, Written]) -> None:
    """Safe to repeat, and to interrupt at any point."""
    workspace, ordered = goal.workspace, assembly.in_order(receipts)
    with workspace.commit_lock():
        stock = Stock(workspace)
        indexes = {
            split: _prepare(goal, ordered, split, merged, stock)
            for split in assembly.split_names(ordered)
        }
        earlier = workspace.read_build() or Build()
        current = {split: existing_index(workspace, split) for split in indexes}
        if current != indexes:  # another job may have finished here since this one began
            check_may_write(workspace, indexes, goal.build, goal.overwrite)
        retired = {s: d for s, d in (earlier.retired | earlier.indexes).items() if s not in indexes}
        digests = {split: index.updated_at for split, index in indexes.items()}
        build = msgspec.structs.replace(goal.build, indexes=digests, retired=retired)
        workspace.write_build(build)
        for split, index in indexes.items():
            if index != current[split]:
                (workspace.output / split).write(INDEX, msgspec.json.encode(index))
        for split, index in indexes.items():
            _clear(workspace.output / split, DATASET_FILE, keep=files_of(index))
        for split, updated_at in retired.items():
            _retire(workspace, split, updated_at)
        _clear_workspace(workspace, ordered)
        if retired:
            workspace.write_build(msgspec.structs.replace(build, retired={}))


def files_of(index: Index) -> set[str]:
    names = {name for c in index.chunks for name in (c.filename, side_name(c.filename))}
    if index.tokenmill:
        tokenizer = index.tokenmill.content.tokenizer
        names |= {index.tokenmill.inputs, *([tokenizer.file] if tokenizer else [])}
    return names


def _prepare(
    goal: Goal, receipts: Sequence[Receipt], split: str, merged: Mapping[str, Written], stock: Stock
) -> Index:
    """Write all of a split but its index."""
    folder, content = goal.workspace.output / split, receipts[0].content
    planned = assembly.chunks_of(receipts, split, goal.chunk_tokens)
    chunks = [merged[c.key] if isinstance(c, Merge) else c for _, c in planned]
    for chunk in chunks:
        if path := stock.lacks(split, chunk):
            raise TokenmillError(
                f"{path} was written, but is now missing or of another size, so no index was "
                "written. Make sure that no other job uses this output, and run the command again."
            )
    inputs = assembly.inputs_of(receipts, split, [first_row for first_row, _ in planned], goal.hubs)
    encoded = msgspec.json.encode(inputs)
    inputs_name = f"inputs-{digest(encoded)}.json"
    _write_if_changed(folder, inputs_name, encoded)
    if content.tokenizer:
        name = content.tokenizer.file
        _write_if_changed(folder, name, goal.workspace.kept_tokenizer(name))
    ledger = total(source.ledger for source in inputs.sources)
    if content.pack_length:
        room = content.pack_length * sum(chunk.entry.packs for chunk in chunks)
        ledger += Ledger(changes={"padding_tokens": room - ledger.tokens})
    longest = max(receipt.splits[split].longest for receipt in receipts)
    metadata = Metadata(
        FORMAT_VERSION, content, ledger, inputs_name, assembly.column_types(receipts), longest
    )
    return make_index([chunk.entry for chunk in chunks], metadata)


def _write_if_changed(folder: Folder, name: str, data: bytes) -> None:
    if folder.read(name) != data:
        folder.write(name, data)
        if folder.read(name) != data:
            raise TokenmillError(f"{folder.file(name)} was written, but reads back differently.")


def _retire(workspace: Workspace, split: str, updated_at: str) -> None:
    """Unless another job's dataset has taken its place."""
    folder = workspace.output / split
    try:
        index = existing_index(workspace, split)
    except TokenmillError:
        return
    if (index and index.updated_at != updated_at) or (split and Workspace(folder).root.sizes()):
        return
    folder.delete([INDEX])
    _clear(folder, DATASET_FILE, keep=())


def _clear_workspace(workspace: Workspace, receipts: Sequence[Receipt]) -> None:
    files = (file for r in receipts for output in r.splits.values() for file in output.files)
    tokenizer = receipts[0].content.tokenizer
    _clear(workspace.receipts, RECEIPT_FILE, keep={receipt.name for receipt in receipts})
    _clear(workspace.parts, PART_FILE, keep={f.filename for f in files if isinstance(f, Part)})
    _clear(workspace.root, _WORK_FILE, keep={f"{tokenizer.file}.zst"} if tokenizer else ())


def _clear(folder: Folder, ours: re.Pattern[str], keep: Collection[str]) -> None:
    folder.delete(
        name
        for name in folder.sizes()
        if name not in keep and (ours.fullmatch(name) or UNFINISHED.fullmatch(name))
    )
