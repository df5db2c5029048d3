"""The hidden folder beside a dataset: receipts of finished work, small parts, and locks.

Readers never look at it. Deleting it loses only the ability to resume and append.
"""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import msgspec
import zstandard

from tokenmill.hashing import digest, fingerprint
from tokenmill.shards.index import ChunkEntry, ColumnType, Content, damaged
from tokenmill.shards.layout import side_name
from tokenmill.shards.ledger import Ledger
from tokenmill.storage import Folder
from tokenmill.storage.base import WORK_FOLDER

RECEIPT_FILE = re.compile(r"[0-9a-f]{32}-\d+\.json")
PART_FILE = re.compile(r"part-[0-9a-f]{32}\.arrow")
OVERWRITING = "overwriting"  # holds the settings of a forced rebuild that has yet to finish
_EARLIER_FILE = re.compile(r"earlier-[0-9a-f]{32}\.jsonl")
_RECORD = "build.json"
_THREADS = 16

_T = TypeVar("_T")
Key = tuple[int, int, str, int]


class Part(msgspec.Struct, frozen=True, tag=True):
    """Too few documents for a chunk of their own, kept to be merged with their neighbours."""

    filename: str
    weight: int  # what it counts for against `chunk_tokens`
    size: int


class Written(msgspec.Struct, frozen=True, tag=True):
    entry: ChunkEntry
    side_bytes: int


class Output(msgspec.Struct, frozen=True):
    """What one batch gave to one split."""

    ledger: Ledger
    files: list[Written | Part]
    columns: dict[str, ColumnType]
    longest: int


class Receipt(msgspec.Struct, frozen=True):
    key: Key
    unit: str
    following: int | None
    units_in_source: int
    stored_bytes: int
    spans: list[tuple[str, int, str | None]]  # a file's name, how many of its rows, and any damage
    problems: list[tuple[int, str]]
    content: Content
    splits: dict[str, Output]  # under "" if the dataset is not split

    @property
    def name(self) -> str:
        return f"{fingerprint(self.unit, self.key[:3])}-{self.key[3]}.json"

    @property
    def tokens(self) -> int:
        return sum(output.ledger.tokens for output in self.splits.values())


class Build(msgspec.Struct, frozen=True):
    """How a dataset is made, to tell an append from a replacement."""

    settings: dict[str, str] = {}  # fingerprints, by the words that name them in a refusal
    files: list[tuple[int, str]] = []
    plan: str = ""  # a fingerprint of all that the result depends on
    indexes: dict[str, str] = {}  # each split's `updated_at`
    retired: dict[str, str] = {}  # the same for splits of earlier builds, until they are deleted


class Stock:
    """The files that an output holds, to check receipts against. Each folder is listed once."""

    def __init__(self, workspace: "Workspace") -> None:
        self._workspace = workspace
        self.sizes = cache(Folder.sizes)

    def lacks(self, split: str, file: Written | Part) -> str | None:
        """The path of a file that is missing or of the wrong size."""
        if isinstance(file, Part):
            folder, expected = self._workspace.parts, {file.filename: file.size}
        else:
            folder, name = self._workspace.output / split, file.entry.filename
            expected = {name: file.entry.chunk_bytes, side_name(name): file.side_bytes}
        found = self.sizes(folder)
        return next((folder.file(n) for n, size in expected.items() if found.get(n) != size), None)

    def backs(self, receipt: Receipt) -> bool:
        return not any(
            self.lacks(split, file) for split, out in receipt.splits.items() for file in out.files
        )


def whole_units(receipts: Iterable[Receipt]) -> dict[tuple[int, int, str], bool]:
    """Whether each unit's batches are all there: each names the next, up to the last."""
    chains: dict[tuple[int, int, str], dict[int, int | None]] = {}
    for receipt in receipts:
        chains.setdefault(receipt.key[:3], {})[receipt.key[3]] = receipt.following
    return {unit: {0, *chain.values()} == {*chain, None} for unit, chain in chains.items()}


@dataclass(frozen=True)
class Workspace:
    output: Folder

    @property
    def root(self) -> Folder:
        return self.output / WORK_FOLDER

    @property
    def receipts(self) -> Folder:
        return self.root / "receipts"

    @property
    def parts(self) -> Folder:
        return self.root / "parts"

    def run_lock(self) -> AbstractContextManager[bool]:
        """Only saves wasted work. An object store could not tell a killed run from a live one."""
        is_local = self.output.place.is_local
        return self.root.lock("run.lock", wait=False) if is_local else nullcontext(True)

    def commit_lock(self) -> AbstractContextManager[bool]:
        """Keeps one commit from clearing out files that another is about to publish."""
        return self.root.lock("commit.lock", wait=True)

    def keep_tokenizer(self, name: str, compressed: bytes) -> None:
        """The commit, which sees no batch, copies it from here into each split."""
        if self.root.place.info(self.root.file(f"{name}.zst")) is None:
            self.root.write(f"{name}.zst", compressed)

    def kept_tokenizer(self, name: str) -> bytes:
        try:
            definition = zstandard.decompress(self.root.read(f"{name}.zst") or b"")
        except zstandard.ZstdError:
            definition = b""
        if digest(definition) not in name:
            raise damaged(self.root.file(f"{name}.zst"), "its checksum does not match")
        return definition

    def write_receipt(self, receipt: Receipt) -> None:
        self.receipts.write(receipt.name, msgspec.json.encode(receipt))

    def receipt_names(self) -> list[str]:
        return [name for name in self.receipts.sizes() if RECEIPT_FILE.fullmatch(name)]

    def read_receipts(self, names: Iterable[str]) -> list[Receipt]:
        """Those that are unreadable are left out, so their work is done again."""
        with ThreadPoolExecutor(_THREADS) as threads:
            decoded = (_decode(data, Receipt) for data in threads.map(self.receipts.read, names))
            return [receipt for receipt in decoded if receipt]

    def keep_receipts(self, receipts: Iterable[Receipt]) -> str:
        """One file of many receipts, which a job's graph can name instead of holding them."""
        data = msgspec.json.Encoder().encode_lines(receipts)
        name = f"earlier-{digest(data)}.jsonl"
        self.root.delete(filter(_EARLIER_FILE.fullmatch, self.root.sizes()))
        self.root.write(name, data)
        return name

    def read_build(self) -> Build | None:
        return _decode(self.root.read(_RECORD), Build)

    def write_build(self, build: Build) -> None:
        self.root.write(_RECORD, msgspec.json.encode(build))


def _decode(data: Any, shape: type[_T]) -> _T | None:
    try:
        return msgspec.json.decode(data or b"", type=shape)
    except (msgspec.MsgspecError, UnicodeDecodeError):
        return None
