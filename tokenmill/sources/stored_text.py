"""Datasets of text that tokenmill wrote, where they lie among a source's files."""

import logging
import posixpath
from collections.abc import Sequence

from tokenmill.errors import UsageError
from tokenmill.shards.text_layout import CARD, TEXT_FILE, read_text_index
from tokenmill.sources.file_formats import format_of_name
from tokenmill.storage import FileInfo, Folder, Place
from tokenmill.wording import listing

_LOG = logging.getLogger("tokenmill")


def with_finished_text(place: Place, files: Sequence[FileInfo]) -> list[FileInfo]:
    """Of the text that we wrote, take only what its index lists.

    Beside other data, it is the output of a job that reads that data, and is left out.
    """
    ours = {file for file in files if TEXT_FILE.fullmatch(posixpath.basename(file.path))}
    if not ours:
        return list(files)
    folders = {Folder(place, posixpath.dirname(file.path)) for file in ours}
    # A file that was copied out of its dataset is the user's own.
    folders = {folder for folder in folders if folder.read(CARD, 0, 1) is not None}
    ours = {file for file in ours if Folder(place, posixpath.dirname(file.path)) in folders}
    others = [file for file in files if file not in ours]
    data = [file.path for file in others if format_of_name(file.path)]
    for path in (each for each in data if Folder(place, posixpath.dirname(each)) in folders):
        raise UsageError(
            f"{path} lies among the text that tokenmill wrote, so it is unclear which to read. "
            "Move it, or name the files with a glob, such as text-*."
        )
    if ours and data:
        _LOG.warning(
            "Not reading the text that tokenmill wrote to %s, since it lies among other data. To "
            "read it as well, make it a source of its own.",
            listing(map(str, folders)),
        )
        return others
    listed = {path for folder in folders for path in _listed(folder)}
    return [file for file in files if file not in ours or file.path in listed]


def _listed(folder: Folder) -> list[str]:
    if (index := read_text_index(folder)) is None:
        raise UsageError(
            f"The job that writes {folder} did not finish, or its folder .records is lost. Run "
            "that job again before you read from it."
        )
    sizes = folder.sizes()
    for chunk in (each for each in index.chunks if sizes.get(each.filename) != each.chunk_bytes):
        raise UsageError(
            f"{folder.file(chunk.filename)} is missing or of another size than was written. Copy "
            "it again, or run the command that wrote it."
        )
    return [folder.file(chunk.filename) for chunk in index.chunks]
