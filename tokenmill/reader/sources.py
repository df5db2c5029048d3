"""Open the datasets of a loader, and check that they belong together."""

import os
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations
from typing import Any

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.shards.dataset import Shards
from tokenmill.shards.index import TokenizerInfo

Path = str | os.PathLike[str]
Weights = Mapping[Any, float]  # by path


def by_name(data: Path | Weights) -> dict[str, float]:
    if isinstance(data, str | os.PathLike):
        return {os.fspath(data): 1.0}
    if not isinstance(data, Mapping) or not data:
        raise UsageError("Give the path of a dataset, or a dict of paths and their weights.")
    return {os.fspath(path): weight for path, weight in data.items()}


def open_sources(names: Iterable[str], open_one: Callable[[str], Shards]) -> dict[str, Shards]:
    """Ordered by content, so that the order of samples ignores where they lie or are listed."""
    opened = {name: open_one(name) for name in names}
    for first, second in combinations(opened.values(), 2):
        if first.identity == second.identity:
            raise TokenmillError(
                f"{first.folder} and {second.folder} hold the same data. "
                "List it once, with the sum of the weights."
            )
        one, other = tokenizer_of(first), tokenizer_of(second)
        if one and other and one.vocabulary != other.vocabulary:
            raise TokenmillError(
                f"{first.folder} and {second.folder} were made with different tokenizers, so their "
                "ids mean different things. Build them with the same one."
            )
    return dict(sorted(opened.items(), key=lambda item: item[1].identity))


def tokenizer_of(shards: Shards) -> TokenizerInfo | None:
    return shards.index.tokenmill.content.tokenizer if shards.index.tokenmill else None


def filler_id(sources: Iterable[Shards]) -> int:
    infos = filter(None, map(tokenizer_of, sources))
    return next((i for info in infos for i in (info.pad_id, info.eos_id) if i is not None), 0)
