"""Decontamination: drop the examples that share a run of words with a test set.

This module holds the settings and the step, and imports numba only when the step is applied.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from msgspec import Meta

from tokenmill.batch import Batch, with_notice
from tokenmill.curation.texts import Items
from tokenmill.settings import Settings, Texts, listed
from tokenmill.storage import Folder
from tokenmill.trail import in_step
from tokenmill.work.files import NamedFile

MOST_RUNS = 8_000_000
_VERSION = 1  # Raise this when the same test sets come to drop other rows.

_Words = Annotated[int, Meta(ge=1, le=200)]


class Matching(Settings, frozen=True, kw_only=True):
    words: _Words = 13
    min_words: _Words = 4


class DecontaminateSettings(Matching, frozen=True, kw_only=True):
    against: Texts

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(sorted(set(listed(self.against))))

    @property
    def identity(self) -> object:
        return ["decontaminate", _VERSION, self.names, self.words, self.min_words]


class IndexFile(NamedTuple):
    file: NamedFile
    notices: list[str]  # about what the index leaves out


def write_index(
    folder: Folder, test_sets: Mapping[str, Iterable[Items]], matching: Matching
) -> IndexFile:
    """Each test set's batches must come in the order of their keys."""
    from tokenmill.curation.indexing import build_index

    index, notices = build_index(test_sets, matching.words, matching.min_words, MOST_RUNS)
    return IndexFile(NamedFile.write(folder, "index-{}.msgpack", index.encoded()), notices)


@dataclass(frozen=True)
class Decontaminator:
    """Filters each batch by itself. A worker reads the index from `folder` once."""

    names: tuple[str, ...]  # of the test sets
    matching: Matching
    folder: Folder
    index: IndexFile | None = field(default=None, repr=False)  # It is built once there is work.

    @property
    def shown(self) -> dict[str, object]:
        return {"against": ", ".join(self.names), "words": self.matching.words}

    def apply(self, batch: Batch) -> Batch:
        lengths = {"words": self.matching.words, "min_words": self.matching.min_words}
        return in_step(
            batch, "decontaminate", {"against": list(self.names), **lengths}, self._screen
        )

    def _screen(self, batch: Batch) -> Batch:
        from tokenmill.curation.run_index import load_index

        assert self.index is not None
        for notice in self.index.notices:
            batch = with_notice(batch, notice, "decontaminate")
        return load_index(self.folder, self.index.file).screen(batch)
