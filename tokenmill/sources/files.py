"""Find a source's files, and pin them."""

import logging
import posixpath
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from tokenmill.errors import UsageError
from tokenmill.storage import FileInfo, Options, Place, place_of
from tokenmill.wording import listing

_LOG = logging.getLogger("tokenmill")
_WILDCARD = re.compile(r"[*?\[]")
_DATA_FILE = re.compile(r"\.(jsonl|ndjson|jsonlines)(\.zstd?)?\Z|\.json\.zstd?\Z", re.IGNORECASE)


class InputFile(NamedTuple):
    name: str  # relative to the source, so that output does not depend on where the input lies
    info: FileInfo
    place: Place


def find_files(patterns: Sequence[str], options: Options = None) -> list[InputFile]:
    """Every file that these files, folders and globs name: once each, sorted by name."""
    roots, found = [], {}
    for pattern in patterns:
        place = place_of(pattern, options)
        root, infos = _match(place, place.normalize(pattern))
        roots.append(root.rstrip("/").split("/"))
        found.update({info.path: (info, place) for info in infos})
    shared = len(posixpath.commonprefix(roots))
    return sorted(
        (InputFile(_relative(path, shared), info, place) for path, (info, place) in found.items()),
        key=lambda file: file.name,
    )


def _relative(path: str, shared_parts: int) -> str:
    name = "/".join(path.split("/")[shared_parts:])
    return name.encode(errors="backslashreplace").decode()


def _match(place: Place, pattern: str) -> tuple[str, list[FileInfo]]:
    """The folder that names are relative to, and the files."""
    if info := place.info(pattern):
        return posixpath.dirname(pattern), [info]
    if place.is_folder(pattern):
        return pattern, _data_files(pattern, place.walk(pattern))
    parts = pattern.split("/")
    fixed = _fixed_parts(place, parts)
    root, wanted = "/".join(parts[:fixed]) or "/", parts[fixed:]
    candidates = place.walk(root, None if "**" in wanted else len(wanted)) if wanted else []
    files = [info for info in candidates if _fits(info.path.split("/")[fixed:], wanted)]
    if not files:
        raise UsageError(
            f"No file matches {pattern}. Check the path; a glob matches files, not folders, "
            "and ** reaches into subfolders."
        )
    return root, files


def _fixed_parts(place: Place, parts: list[str]) -> int:
    """How many leading parts are plain names. A folder such as `data [old]` is one."""
    for count, part in enumerate(parts):
        if _WILDCARD.search(part) and not place.is_folder("/".join(parts[: count + 1])):
            return count
    return len(parts)


def _fits(found: list[str], wanted: list[str]) -> bool:
    if not found or not wanted:
        return not found and not wanted
    if found[0].startswith(".") and not wanted[0].startswith("."):
        return False
    if wanted[0] == "**":
        rest = wanted[1:]
        return _fits(found, rest) or _fits(found[1:], rest) or _fits(found[1:], wanted)
    return fnmatchcase(found[0], wanted[0]) and _fits(found[1:], wanted[1:])


def _data_files(folder: str, infos: list[FileInfo]) -> list[FileInfo]:
    visible = [info for info in infos if not posixpath.basename(info.path).startswith(".")]
    data = [info for info in visible if _DATA_FILE.search(info.path)]
    others = {posixpath.basename(i.path) for i in visible if not _DATA_FILE.search(i.path)}
    if not data:
        raise UsageError(
            f"No file in {folder} is named like JSON Lines; it holds {listing(others)}. "
            "Name the files with a glob."
        )
    if others:
        _LOG.warning("Not reading these files in %s: %s.", folder, listing(others))
    return data
