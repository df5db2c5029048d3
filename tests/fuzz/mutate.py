"""Small random changes to bytes, text, arrays and JSON values."""

import copy

import numpy as np

EDGES = [0, 1, -1, 2, 7, 64, 8192, 2**20, 2**28, 2**31, 2**32, 2**38, 2**40 - 1, 2**62, 2**64]
ODD_VALUES = [None, True, False, 0.5, 1e300, "", [], {}, [[]], {"": 0}]
ODD_TEXTS = ["..", "../outside", "a/../../outside", "a\\b", "\0", "\ud800", "é\n", "x" * 5000]
DTYPES = ["|b1", "|i1", "|u1", "<i2", "<u2", "<f2", "<i4", "<u4", "<f4", "<i8", "<u8", "<f8"]


def changed_bytes(rng, data):
    at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8, 100])
    flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
    return rng.choice(
        [
            data[:at] + flipped + data[at + 1 :],
            data[:at] + rng.randbytes(size) + data[at + size :],
            data[:at] + bytes(size) + data[at + size :],
            data[:at] + data[at + size :],
            data[:at] + rng.randbytes(size) + data[at:],
            data[:at],
        ]
    )


def changed_text(rng, text, words):
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *words]) + text[at + rng.choice([0, 0, 1, 5]) :]
    return text


def changed_number(rng, number):
    near = [number + 1, number - 1, number + 2, number - 4, number + 8, number * 2, number // 2]
    return rng.choice(rng.choice([near, EDGES]))


def changed_array(rng, array):
    how, at = rng.randrange(6), rng.randrange(len(array) or 1)
    if how == 0:
        return array.astype(rng.choice(DTYPES))
    if how == 1 or not len(array):
        return rng.choice([array[:at], array[1:], array[::-1], np.append(array, array[at:])])
    number = changed_number(rng, int(np.nan_to_num(array[at])))
    array = array.copy()
    array[at] = np.array(number % 2**64, np.uint64).astype(array.dtype)
    return array


def changed_value(rng, value, words=()):
    """A copy with one or a few members replaced, removed, repeated or renamed."""
    value = copy.deepcopy(value)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if places := list(_places(value)):
            _change(rng, *rng.choice(places), places, words)
    return value


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _change(rng, parent, key, places, words):
    old, how = parent[key], rng.randrange(10)
    if how == 0:
        del parent[key]
    elif how == 1 and isinstance(parent, list):
        parent.insert(rng.randrange(len(parent)), copy.deepcopy(old))
    elif how == 1:
        parent[rng.choice([*ODD_TEXTS, *words])] = parent.pop(key)
    elif how == 2:
        other, other_key = rng.choice(places)
        parent[key] = copy.deepcopy(other[other_key])
    elif how == 3:
        parent[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    elif isinstance(old, bool):
        parent[key] = not old
    elif isinstance(old, str):
        parent[key] = rng.choice(rng.choice([ODD_TEXTS, words or ODD_TEXTS]))
    else:
        parent[key] = changed_number(rng, old if isinstance(old, int) else 0)
