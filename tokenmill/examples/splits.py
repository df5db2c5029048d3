"""Assign examples to splits by a seeded hash of their content.

So equal examples share a split, whatever their place, their source or the tokenizer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from math import isclose

import numpy as np
import pyarrow as pa

from tokenmill.batch import SPLIT, Batch
from tokenmill.errors import UsageError
from tokenmill.examples.content import identities
from tokenmill.hashing import hashed
from tokenmill.trail import in_step


@dataclass(frozen=True)
class Splitter:
    names: tuple[str, ...]
    ends: tuple[float, ...]  # of each split's share, cumulative
    seed: int

    @classmethod
    def create(cls, shares: Mapping[str, float], seed: int) -> "Splitter":
        names = sorted(shares)
        if not isclose(sum(shares.values()), 1, abs_tol=1e-6) or min(shares.values()) <= 0:
            raise UsageError(
                f"The shares of a split must be above 0 and add up to 1: {dict(shares)}."
            )
        for name in names:
            if not name or name[0] == "." or "/" in name or not name.isprintable():
                raise UsageError(f"The split name {name!r} is not a plain folder name.")
        return cls(tuple(names), tuple(accumulate(shares[name] for name in names)), seed % 2**64)

    @property
    def identity(self) -> object:
        return {"names": self.names, "ends": self.ends, "seed": self.seed}

    @property
    def shown(self) -> dict[str, object]:
        return {"splits": ", ".join(self.names), "seed": str(self.seed)}

    def apply(self, batch: Batch) -> Batch:
        shares = np.diff(self.ends, prepend=0).round(12).tolist()
        written = {"split_into": dict(zip(self.names, shares, strict=True)), "seed": self.seed}
        return in_step(batch, "split", written, self._assign)

    def _assign(self, batch: Batch) -> Batch:
        draws = hashed(self.seed, *identities(batch).T[:2]) / 2.0**64
        numbers = np.searchsorted(self.ends[:-1], draws, side="right").astype(np.int32)
        return replace(batch.with_column(SPLIT, pa.array(numbers)), splits=self.names)
