"""The files that we wrote in a dataset's folder, whether it holds tokens or text.

Names are relative to that folder, so those of a text dataset's records start with their subfolder.
"""

from collections.abc import Collection

from tokenmill.shards.index import INDEX, Index
from tokenmill.shards.layout import DATASET_FILE
from tokenmill.shards.text_layout import RECORDS, TEXT_FILE, is_text
from tokenmill.storage import Folder
from tokenmill.storage.local import UNFINISHED

INDEXES = (INDEX, f"{RECORDS}/{INDEX}")  # If a crash has left both, the first counts.


def record_name(index: Index, name: str) -> str:
    """Name the index, or another file that describes its dataset."""
    return f"{RECORDS}/{name}" if is_text(index.content) else name


def own_files(folder: Folder) -> dict[str, int]:
    """Give the size of each index, and of each file whose name shows that we wrote it."""
    return {name: size for name, size in _listed(folder).items() if _is_ours(name)}


def clear_dataset(folder: Folder, keep: Collection[str] = ()) -> None:
    """Delete our files, the index first. The caller has made sure that any index is ours."""
    names = _listed(folder).keys() - keep
    folder.delete(names & set(INDEXES))
    folder.delete(
        name
        for name in names - set(INDEXES)
        if _is_ours(name) or UNFINISHED.fullmatch(name.rpartition("/")[2])
    )


def _listed(folder: Folder) -> dict[str, int]:
    records = (folder / RECORDS).sizes()
    return folder.sizes() | {f"{RECORDS}/{name}": size for name, size in records.items()}


def _is_ours(name: str) -> bool:
    own = name.removeprefix(f"{RECORDS}/")
    return own == INDEX or bool(DATASET_FILE.fullmatch(own) or TEXT_FILE.fullmatch(name))
