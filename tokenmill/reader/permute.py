"""Integer hashing and permutations. Saved loader states replay through these: never change them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Keys = NDArray[np.uint64]

_ROUNDS = 10
_GOLDEN = 0x9E3779B97F4A7C15


def hashed(*parts: Any) -> Keys:
    """A 64-bit hash of integers or of arrays of them. Their order matters."""
    key = np.zeros(1, np.uint64)
    for part in parts:
        value = np.uint64(part % 2**64) if isinstance(part, int) else part.astype(np.uint64)
        key = _mixed(key + np.uint64(_GOLDEN)) ^ value
    return _mixed(key + np.uint64(_GOLDEN))


def permuted(index: Integers, size: Integers | int, key: Keys) -> Integers:
    """Where each index goes, in the permutation of `range(size)` that its key selects."""
    size, key = np.broadcast_to(size, index.shape), np.broadcast_to(key, index.shape)
    # Even, since rounds on an odd side can only give even permutations.
    side = 2 * np.ceil(np.sqrt(size) / 2).astype(np.uint64)
    result = _feistel(index, side, key)
    # The square is a little larger than the range, so what lands outside goes round again.
    outside = np.flatnonzero(result >= size)
    while len(outside):
        result[outside] = _feistel(result[outside], side[outside], key[outside])
        outside = outside[result[outside] >= size[outside]]
    return result


def _feistel(index: Integers, side: Keys, key: Keys) -> Integers:
    """A permutation of `range(side * side)`."""
    left, right = np.divmod(index.astype(np.uint64), side)
    for round_ in range(1, _ROUNDS + 1):
        noise = _mixed(key + right + np.uint64(round_ * _GOLDEN % 2**64))
        total = left + ((noise >> 32) * side >> 32)
        left, right = right, np.minimum(total, total - side)  # modulo side, as unsigned wraps
    return (left * side + right).astype(np.int64)


def _mixed(value: Any) -> Keys:
    """The finalizer of SplitMix64."""
    value = (value ^ (value >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: Keys = value ^ (value >> 31)
    return mixed
