"""The one way to reach files, for the writer and the reader alike."""

import os

from tokenmill.errors import UsageError
from tokenmill.storage.base import FileInfo, Folder, Place
from tokenmill.storage.local import LocalPlace

__all__ = ["FileInfo", "Folder", "Place", "open_folder", "place_of"]


def place_of(location: str) -> Place:
    if "://" in location:
        raise UsageError(f"{location}: only local paths are supported.")
    return LocalPlace()


def open_folder(location: str | os.PathLike[str]) -> Folder:
    location = os.fspath(location)
    place = place_of(location)
    return Folder(place, place.normalize(location))
