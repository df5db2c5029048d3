"""A digest of what a function does: its code, and all of the user's own that it can reach.

A pickle would not serve: it holds file paths and random ids, so it changes when nothing else has.
Bytecode differs between Pythons, so it stands in only for code that has no source.
"""

import dis
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

from tokenmill.sources.syntax import (
    class_syntax,
    function_syntax,
    names_in,
    nested_code,
    plain_syntax,
)

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PLAIN = (str, bytes, int, float, complex, bool, type(None), type(...))
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_LONGEST_PATH = 1024
# Compiled libraries open such files without Python's knowing.
_DATA_FILES = (".parquet", ".arrow", ".feather", ".orc", ".csv", ".json", ".jsonl", ".duckdb")
_MODEL_FILES = (".bin", ".ftz", ".model", ".onnx", ".safetensors", ".arpa", ".gguf")


def is_users_own(module: object) -> bool:
    """Not Python's, not installed, and not tokenmill."""
    name, path = getattr(module, "__name__", ""), getattr(module, "__file__", None)
    if not isinstance(path, str):  # a notebook, or a folder without __init__.py
        folder = next(iter(getattr(module, "__path__", ())), None)
        if not isinstance(folder, str):
            return name == "__main__"
        path = f"{folder}/__init__.py"
    return path.endswith(".py") and not (is_installed(path) or _package(name) == "tokenmill")


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD_LIBRARY)


class CodeDigest:
    """Besides its `value`, it tells what the function reaches outside its own code."""

    def __init__(self, function: object) -> None:
        self.modules: set[ModuleType] = set()  # the user's own
        self.packages: set[str] = set()  # any others, by the names that they are imported under
        self.file_names: set[str] = set()  # strings that look like a data file's or a model's
        self._root = function
        # It holds each object, so that its id stays its own.
        self._known: dict[int, tuple[object, bytes]] = {}
        self.value = self._digest(function).hex()

    def _digest(self, value: Any) -> bytes:
        if type(value) in _PLAIN:
            is_short_text = isinstance(value, str) and len(value) < _LONGEST_PATH
            if is_short_text and value.endswith(_DATA_FILES + _MODEL_FILES):
                self.file_names.add(value)
            return xxhash.xxh3_128_digest(ascii(value).encode())
        if id(value) not in self._known:
            self._known[id(value)] = value, b"itself"
            digests = [self._digest(part) for part in self._parts(value)]
            in_order = sorted(digests) if isinstance(value, set | frozenset) else digests
            kind = type(value).__name__.encode()
            self._known[id(value)] = value, xxhash.xxh3_128_digest(b"".join([kind, *in_order]))
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        if type(value) in (list, tuple, set, frozenset):
            yield from value
        elif type(value) is dict:
            yield from value.items()
        elif isinstance(value, os.PathLike):
            yield os.fspath(value)
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
            yield from (value.co_exceptiontable, value.co_flags & _STARRED)
        elif isinstance(value, ModuleType):
            yield value.__name__
            if self._is_own(value.__name__):
                yield _public(vars(value))
        elif isinstance(value, FunctionType | type):
            is_own = self._is_own(value.__module__) or "<" in value.__qualname__
            if not (is_own or value is self._root):
                yield from (_package(value.__module__).lstrip("_"), value.__qualname__)
            elif isinstance(value, FunctionType):
                self.packages.update(_imported_by(value.__code__))
                yield from _function_parts(value)
            else:
                yield from _class_parts(value)
        else:
            yield from _object_parts(value)

    def _is_own(self, module_name: str | None) -> bool:
        module = sys.modules.get(module_name or "")
        if module is None:
            return True
        if is_users_own(module):
            self.modules.add(module)
        else:
            self.packages.add(_package(module.__name__))
        return module in self.modules


def _package(module_name: str) -> str:
    """The modules within a package are its own affair, and Python itself renames some."""
    return module_name.partition(".")[0]


def _imported_by(code: CodeType) -> Iterator[str]:
    for instruction in (i for each in nested_code(code) for i in dis.get_instructions(each)):
        if instruction.opname == "IMPORT_NAME":
            yield _package(instruction.argval)


def _function_parts(function: FunctionType) -> Iterator[Any]:
    if hasattr(function, "dispatch") and hasattr(function, "registry"):  # `singledispatch`
        yield dict(function.registry)
        return
    code, syntax = function.__code__, function_syntax(function)
    yield plain_syntax(syntax) if syntax else code
    yield from (function.__defaults__, function.__kwdefaults__, _public(vars(function)))
    for cell in function.__closure__ or ():
        yield None if cell == CellType() else cell.cell_contents
    names = {name for each in nested_code(code) for name in each.co_names}
    yield _globals(names, function.__globals__)


def _class_parts(cls: type) -> Iterator[Any]:
    yield from (cls.__qualname__, cls.__bases__)
    members = _public(vars(cls))
    if syntax := class_syntax(cls):
        # Each Python gives a dataclass or an enum other hidden members, which the source implies.
        names = names_in(syntax)
        members = {name: each for name, each in members.items() if name[0] != "_" or name in names}
        yield from (plain_syntax(syntax), _globals(names, vars(sys.modules[cls.__module__])))
    yield members


def _globals(names: Iterable[str], known: Mapping[str, Any]) -> dict[str, Any]:
    return {name: known[name] for name in sorted(names) if name in known and name != "__file__"}


def _public(names: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out where a thing was defined, and what Python caches in it."""
    return {
        name: value
        for name, value in sorted(names.items())
        if not name.startswith("__")
        or (isinstance(value, FunctionType) and not is_installed(value.__code__.co_filename))
    }


def _object_parts(value: Any) -> Iterator[Any]:
    # These show decorated functions, properties and regular expressions.
    for name in ("__wrapped__", "fget", "func", "pattern", "flags"):
        if isinstance(inner := getattr(value, name, None), FunctionType | str | bytes | int):
            yield inner
    if type(value).__name__ == "cached_property":
        return  # Python 3.11 keeps a lock in it.
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return  # it cannot be sent to workers either, which is reported then
    for part in [reduced] if isinstance(reduced, str) else reduced:
        yield list(part) if isinstance(part, Iterator) else part
