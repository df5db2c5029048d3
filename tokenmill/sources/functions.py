"""A user's function: loaded on the driver, fingerprinted, and shipped to workers by value."""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np

from tokenmill.errors import UsageError
from tokenmill.sources.code_digest import CodeDigest, is_users_own
from tokenmill.wording import excerpt, suggestion


class FunctionError(Exception):
    """Its message is the cause, ready to follow a row's place."""


@dataclass(frozen=True)
class UserFunction:
    name: str
    fingerprint: str  # as receipts know it; see `pipelines/old_work.py`
    exact_digest: str
    takes_rng: bool
    pickled: bytes = field(repr=False, compare=False)

    def call(self, row: Mapping[str, Any], seed: int | None) -> list[Mapping[str, Any]]:
        function = _unpickled(self)
        try:
            made = function(row) if seed is None else function(row, rng=np.random.default_rng(seed))
            if made is None or isinstance(made, Mapping | str) or not isinstance(made, Iterable):
                made = [made]
            # Copied at once, since a generator may change and yield the same dict again.
            return [_as_row(each, self.name) for each in made if each is not None]
        except FunctionError:
            raise
        except Exception as error:
            raise self._failure(error) from None

    def call_with(self, value: Any) -> Any:
        try:
            return _unpickled(self)(value)
        except Exception as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> FunctionError:
        line = traceback.extract_tb(error.__traceback__)[:2][-1].lineno
        return FunctionError(
            f"{self.name} raised {type(error).__name__}: {error} (at line {line} of its file)"
        )


def load_function(
    given: str | Callable[..., Any], folder: str | os.PathLike[str], key: str = "map"
) -> UserFunction:
    """Load a callable, `file.py:name` or `package.module:name`, which the user gave as `key`."""
    try:
        return _load(given, folder)
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from None


def _load(given: str | Callable[..., Any], folder: str | os.PathLike[str]) -> UserFunction:
    with _importable_from(given, folder):
        function = _find(given, Path(folder)) if isinstance(given, str) else given
        name = getattr(function, "__name__", type(function).__name__)
        if not callable(function):
            raise UsageError(f"{given!r} is not a function.")
        first, exact = (CodeDigest(function, exact=each) for each in (False, True))
        pickled = _pickled(function, exact)
        return UserFunction(name, first.value, exact.value, _takes_rng(function), pickled)


@lru_cache(maxsize=64)
def _unpickled(function: UserFunction) -> Any:
    return cloudpickle.loads(function.pickled)


def _as_row(made: Any, name: str) -> Mapping[str, Any]:
    if not isinstance(made, Mapping | str):
        raise FunctionError(f"{name} must give dicts, strings or None, but gave {excerpt(made)}")
    return {"text": made} if isinstance(made, str) else dict(made)


def _takes_rng(function: Any) -> bool:
    with suppress(TypeError, ValueError):  # some built-ins have no signature
        return "rng" in inspect.signature(function).parameters
    return False


@contextmanager
def _importable_from(given: object, folder: str | os.PathLike[str]) -> Iterator[None]:
    """Lets a file import its neighbours, then forgets them: another recipe's may share a name."""
    if not isinstance(given, str):
        yield
        return
    where = given.rpartition(":")[0]
    home = os.path.abspath(Path(folder, where).parent if where.endswith(".py") else folder)
    before = set(sys.modules)
    sys.path.insert(0, home)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for name in sorted(set(sys.modules) - before, reverse=True):
            module = sys.modules[name]
            if is_users_own(module) and home in str(module.__file__ or list(module.__path__)):
                del sys.modules[name]
        sys.path.remove(home)


def _find(given: str, folder: Path) -> Any:
    where, _, name = given.rpartition(":")
    if not where or not name.isidentifier():
        raise UsageError(f"write file.py:function or package.module:function, not {given!r}.")
    try:
        module = (
            _run_file(folder / where) if where.endswith(".py") else importlib.import_module(where)
        )
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load {where}: {type(error).__name__}: {error}") from None
    if not hasattr(module, name):
        raise UsageError(f"{where} has no {name!r}.{suggestion(name, dir(module))}")
    return getattr(module, name)


def _run_file(path: Path) -> ModuleType:
    module = ModuleType("_tokenmill_map")
    module.__file__ = os.path.abspath(path)
    code = compile(path.read_bytes(), module.__file__, "exec")
    sys.modules[module.__name__] = module  # dataclasses look their module up there
    try:
        exec(code, vars(module))
    except BaseException:
        del sys.modules[module.__name__]
        raise
    return module


def _pickled(function: Any, digest: CodeDigest) -> bytes:
    """Workers may lack the user's own modules, so what is used from those travels along."""
    own = [
        m for m in digest.modules if m.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise UsageError(
            f"the function cannot be sent to workers: {error}. Open files, locks and "
            "connections must be made inside it."
        ) from None
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
