"""Load a pickle that may hold only plain data and NumPy arrays, without running its code.

NumPy's own constructors are not allowed: given a forged dtype, they take raw bytes for pointers.
Stand-ins check what the pickle says, and build the real objects from that.
"""

import codecs
import collections
import datetime
import math
import pickle
import re
from typing import Any

import numpy as np

_PLAIN_DTYPE = re.compile(r"[biufSU]\d+|O[48]")


class RefusedError(pickle.UnpicklingError):
    """Its message is the name that the pickle asked for."""


class SafeUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if (known, name) not in _ALLOWED:
            raise RefusedError(f"{module}.{name}")
        allowed = _ALLOWED[known, name]
        # A fresh wrapper, since a pickle can set attributes on whatever it is handed.
        return lambda *given: allowed(*given)


class _Dtype:
    def __init__(self, code: Any, *_: Any) -> None:
        if not isinstance(code, str) or not _PLAIN_DTYPE.fullmatch(code):
            raise RefusedError(f"the NumPy dtype {code!r}")
        self.real = np.dtype("O" if code[0] == "O" else code)

    def __setstate__(self, state: Any) -> None:
        if state[1] == ">":
            self.real = self.real.newbyteorder(">")


class _Array(np.ndarray[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, is_fortran, data = state
        real = _real(dtype)
        if len(data) != math.prod(shape) * (1 if real.hasobject else real.itemsize):
            raise pickle.UnpicklingError("an array's data does not fit its shape")
        super().__setstate__((version, shape, real, is_fortran, data))


def _real(dtype: Any) -> np.dtype[Any]:
    if type(dtype) is not _Dtype:
        raise pickle.UnpicklingError("an array has no dtype")
    return dtype.real


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    array = np.frombuffer(data, _real(dtype)).reshape(shape, order="C" if axes else order)
    return (array.transpose(axes) if axes else array).view(_Array)


def _latin1(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise RefusedError(f"the encoding {encoding!r}")
    return codecs.encode(text, "latin1")


_ALLOWED: dict[tuple[str, str], Any] = {
    **{("builtins", t.__name__): t for t in (dict, float, frozenset, int, list, set, str)},
    **{("datetime", name): getattr(datetime, name) for name in ("date", "datetime", "time")},
    ("datetime", "timedelta"): datetime.timedelta,
    ("datetime", "timezone"): datetime.timezone,
    ("builtins", "bytes"): lambda: b"",
    ("collections", "Counter"): collections.Counter,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "defaultdict"): lambda *_: {},
    ("_codecs", "encode"): _latin1,
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): lambda *_: None,  # only ever an argument of _reconstruct
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: _Array(0, np.int8),
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: (
        np.frombuffer(data, _real(dtype))[0].item() if data else ""
    ),
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
}
