"""What to build, checked as soon as it is stated."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from tokenmill.encoding.examples import Rule, make_rule
from tokenmill.errors import UsageError
from tokenmill.pipelines.settings import check_keys, convert, read_yaml
from tokenmill.shards.index import TokenType
from tokenmill.shards.write import DEFAULT_CHUNK_TOKENS, MOST_CHUNK_TOKENS

_Text = Annotated[str, msgspec.Meta(min_length=1)]
_Path = str | os.PathLike[str]


class _Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Source(_Settings, frozen=True, kw_only=True):
    path: _Text | Annotated[list[_Text], msgspec.Meta(min_length=1)]
    text: str | None = None
    input_ids: _Text | None = None
    storage: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.rule()

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path

    def rule(self) -> Rule:
        return make_rule(self.text, self.input_ids)


class DatasetSettings(_Settings, frozen=True, kw_only=True):
    sources: Annotated[list[Source], msgspec.Meta(min_length=1)]
    bos: bool | _Text | None = None
    eos: bool | _Text | None = None
    dtype: TokenType | None = None
    chunk_tokens: Annotated[int, msgspec.Meta(ge=1, le=MOST_CHUNK_TOKENS)] = DEFAULT_CHUNK_TOKENS
    max_bad_rows: Annotated[int, msgspec.Meta(ge=0)] = 0
    invalid_text: Literal["replace", "fail"] = "replace"


class _TopLevel(_Settings, frozen=True, kw_only=True):
    datasets: Annotated[dict[str, Any], msgspec.Meta(min_length=1)]
    tokenizer: _Text | None = None
    output: _Text | None = None
    seed: int = 0
    storage: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The same keys as a recipe file. Relative paths start at `folder`."""

    datasets: Mapping[str, Any] = field(repr=False)  # a source may hold credentials
    tokenizer: _Path | None = None
    output: _Path | None = None
    seed: int = 0
    storage: Mapping[str, Any] | None = field(default=None, repr=False)
    folder: _Path = "."

    def __post_init__(self) -> None:
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        del given["folder"]
        checked = convert(given, _TopLevel, "")
        for name in checked.datasets:
            _check_name(name)
        datasets = {
            name: convert(settings, DatasetSettings, f"datasets.{name}")
            for name, settings in checked.datasets.items()
        }
        object.__setattr__(self, "datasets", datasets)

    @classmethod
    def load(cls, path: _Path) -> "Recipe":
        try:
            keys = read_yaml(Path(path))
            check_keys(keys, _TopLevel, "")
            keys.setdefault("datasets", {})
            return cls(**keys, folder=Path(path).absolute().parent)
        except UsageError as error:
            raise UsageError(f"{os.fspath(path)}: {error}") from None


def _check_name(name: str) -> None:
    parts = name.split("/")
    if name != "." and not all(part and part[0] != "." and part.isprintable() for part in parts):
        raise UsageError(
            f"The dataset name {name!r} is not a plain path inside the output. "
            "Use a name such as web or web/train, or . for the output itself."
        )
