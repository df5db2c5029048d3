"""Check plain settings against their model, with errors in the recipe's own terms."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect

from tokenmill.errors import UsageError
from tokenmill.wording import excerpt, listing, suggestion

_T = TypeVar("_T")
_BRACES_HINT = " In YAML, a template that starts with a brace needs quotes."


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        loaded = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise UsageError(f"cannot read the recipe: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise UsageError(f"{line}not valid YAML: {error.problem}.{_BRACES_HINT}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"not valid YAML: {error}") from None
    if not isinstance(loaded, dict):
        raise UsageError("a recipe is a mapping with the keys tokenizer, output and datasets.")
    return loaded


def convert(settings: Any, model: type[_T], where: str) -> _T:
    try:
        plain = _plain(settings)
        check_keys(plain, model, where)
        return msgspec.convert(plain, model)
    except RecursionError:
        raise UsageError(f"{where or 'The recipe'} contains itself.") from None
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        place = f"{where}{path.removesuffix('`')}".lstrip(".")
        hint = _BRACES_HINT if re.match(r"Expected `.*str.*got `object`", problem) else ""
        raise UsageError(f"{place}: {problem.rstrip('.')}.{hint}".removeprefix(": ")) from None


def check_keys(settings: Any, model: type, where: str) -> None:
    _check_keys(settings, inspect.type_info(model), where)


def _check_keys(value: Any, shape: inspect.Type, where: str) -> None:
    if isinstance(shape, inspect.UnionType):
        for option in shape.types:
            _check_keys(value, option, where)
    elif isinstance(shape, inspect.ListType) and isinstance(value, list):
        for number, item in enumerate(value):
            _check_keys(item, shape.item_type, f"{where}[{number}]")
    elif isinstance(shape, inspect.LiteralType) and isinstance(value, str):
        choices = list(map(str, shape.values))
        if value not in choices:
            raise UsageError(
                f"{where}: Invalid enum value {excerpt(value)}.{suggestion(value, choices)} "
                f"The values are {listing(choices)}."
            )
    elif isinstance(shape, inspect.StructType) and isinstance(value, str | int):
        raise UsageError(
            f"{where}: Expected a mapping such as {{{shape.fields[0].name}: ...}}, "
            f"got {excerpt(value)}."
        )
    elif isinstance(shape, inspect.StructType) and isinstance(value, dict):
        known = {field.name: field.type for field in shape.fields}
        for key, item in value.items():
            if key not in known:
                raise UsageError(
                    f"Unknown key {key!r}{where and ' in '}{where}.{suggestion(str(key), known)} "
                    f"The keys are {listing(known)}."
                )
            _check_keys(item, known[key], f"{where}.{key}".lstrip("."))


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise UsageError(f"line {line}: the key {key.value!r} appears twice.")
                seen.add(key.value)
        return super().construct_mapping(node, deep)
