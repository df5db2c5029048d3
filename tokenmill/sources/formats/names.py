"""What a file's name says about its format."""

import posixpath
from functools import lru_cache

from tokenmill.sources.compression import COMPRESSED_NAME
from tokenmill.sources.rules import FormatName

_EXTENSIONS: dict[FormatName, tuple[str, ...]] = {
    "jsonl": (".jsonl", ".ndjson", ".jsonlines"),
    "json": (".json",),
    "parquet": (".parquet", ".parq", ".pq"),
    "arrow": (".arrow", ".feather"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "text": (".txt", ".text"),
    "pickle": (".pkl", ".pickle"),
}
FORMATS = tuple(_EXTENSIONS)


def format_of_name(name: str) -> FormatName | None:
    return _format_of_ending(".".join(name.rpartition("/")[2].lstrip(".").split(".")[1:][-2:]))


@lru_cache(maxsize=64)
def _format_of_ending(ending: str) -> FormatName | None:
    extension = posixpath.splitext(COMPRESSED_NAME.sub("", f"name.{ending}"))[1].lower()
    return next((each for each, known in _EXTENSIONS.items() if extension in known), None)
