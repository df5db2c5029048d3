"""Read what an earlier step left. Jobs on one output share these files, and delete them."""

from tokenmill.errors import WorkGoneError
from tokenmill.shards.index import checked_against_name
from tokenmill.storage import Folder


def read_work(folder: Folder, name: str, start: int = 0, stop: int | None = None) -> bytes:
    if (data := folder.read(name, start, stop)) is None:
        raise WorkGoneError(
            f"{folder.file(name)} is gone. Another job on this output may have deleted it. "
            "Run the same command again once that job has ended."
        )
    return data


def read_work_named_by_digest(folder: Folder, name: str) -> bytes:
    return checked_against_name(folder, name, read_work(folder, name))
