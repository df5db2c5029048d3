"""Digests that name files and finished work."""

import msgspec
import xxhash


def digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def fingerprint(*values: object) -> str:
    """A digest of plain values that ignores the order of keys."""
    return digest(msgspec.json.encode(values, order="sorted"))
