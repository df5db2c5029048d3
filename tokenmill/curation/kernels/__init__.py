"""Loops over text that numba compiles. This module itself does not import numba.

Steps import a kernel's module only when they apply it, so a job without them starts no slower.
"""

from importlib.util import find_spec

from tokenmill.installing import missing_extra


def require_numba(feature: str) -> None:
    """Refuse a job while it is planned, if its workers could not run the kernels."""
    if find_spec("numba") is None:
        raise missing_extra(feature, "curate")
