"""How a dataset was made, from the record in its workspace. A copy of the dataset may lack that."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.settings import listed
from tokenmill.shards.dataset import Shards
from tokenmill.storage import Folder
from tokenmill.work.workspace import BuildRecord, Workspace

_LOCATIONS = ("path", "from", "hub")


def record_of(shards: Shards) -> tuple[BuildRecord, str] | None:
    """Give the record and the split's name. It counts only if it names this very index."""
    above, _, name = shards.folder.path.rpartition("/")
    for output, split in ((shards.folder, ""), (Folder(shards.folder.place, above), name)):
        with suppress(TokenmillError):  # A reader may have access to the dataset's files alone.
            record = Workspace(output).read_record()
            if record and record.indexes.get(split) == shards.index.updated_at:
                return record, split
    return None


def making_of(shards: Shards) -> dict[str, Any] | None:
    found = record_of(shards) if shards.index.tokenmill else None
    return (found and found[0].making) or None


def source_labels(sources: Sequence[Mapping[str, Any]], making: Any) -> list[str]:
    """Name each source of a summary, so that no two are named alike."""
    given = dict(enumerate(making["sources"], 1)) if making else {}
    places = [_place(given.get(source["source"], {})) for source in sources]
    labels = [source["name"] or _by_files(source) for source in sources]
    for at, label in enumerate(labels[:]):
        alike = [
            n for n, other in enumerate(sources) if not other["name"] and _by_files(other) == label
        ]
        if at not in alike or len(alike) == 1:
            continue
        tail = _own_tail(places[at], [places[n] for n in alike if n != at])
        labels[at] = f"{label} of {tail}" if tail else f"{label} of source {sources[at]['source']}"
    return labels


def _by_files(source: Mapping[str, Any]) -> str:
    more = f" and {source['files'] - 1:,} more" if source["files"] > 1 else ""
    hub = f"{source['hub']}, " if source["hub"] else ""
    return f"{hub}{source['first_file']}{more}"


def _place(source: Mapping[str, Any]) -> list[str]:
    paths = [path for key in _LOCATIONS for path in listed(source.get(key))]
    return paths[0].rstrip("/").split("/") if paths else []


def _own_tail(place: list[str], others: Sequence[list[str]]) -> str | None:
    """Take no more of a path than tells it from the others, since reports get passed around."""
    tails = (place[-size:] for size in range(1, len(place) + 1))
    own = (tail for tail in tails if all(other[-len(tail) :] != tail for other in others))
    return "/".join(next(own, ())) or None


def tokenizer_name(making: Mapping[str, Any]) -> str | None:
    """Give a hub id whole, and of a path its last two names."""
    location = making["tokenizer"]
    return location and "/".join(location.rstrip("/").split("/")[-2:])


def settings_text(settings: Mapping[str, Any] | None) -> str:
    """Write them much as a recipe does."""
    return ", ".join(_pairs(settings or {}))


def _pairs(settings: Mapping[str, Any]) -> Iterator[str]:
    return (f"{key}: {_value_text(value)}" for key, value in settings.items())


def _value_text(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{settings_text(value)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value_text, value))}]"
    return value if isinstance(value, str) and value else json.dumps(value)
