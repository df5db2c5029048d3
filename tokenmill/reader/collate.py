"""From samples to a batch of NumPy arrays, in the form that transformers' models take."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.reader.permute import Integers
from tokenmill.reader.samples import Stretch

IGNORE = -100
Sample = tuple[Stretch, int]
NumpyBatch = dict[str, Any]


@dataclass(frozen=True)
class Collator:
    batch_size: int
    width: int  # tokens in a row, before any shift
    dtype: np.dtype[Any]
    pad_id: int
    shift_labels: bool
    position_ids: bool
    varlen: bool

    def collate(self, samples: Sequence[Sample]) -> NumpyBatch:
        """Missing rows and the ends of short ones are filled, and never trained on."""
        rows = [s.tokens[s.bounds[at] : s.bounds[at + 1]] for s, at in samples]
        stored = np.frombuffer(b"".join(rows), self.dtype)
        input_ids: Any
        if len(stored) == self.batch_size * self.width:
            input_ids = stored.astype(np.int64).reshape(self.batch_size, self.width)
            labels, lengths = input_ids.copy(), None
        else:
            lengths = np.array([*map(len, rows), *[0] * (self.batch_size - len(rows))])
            is_real = np.arange(self.width) < lengths[:, None]
            input_ids, labels = np.full(is_real.shape, self.pad_id), np.full(is_real.shape, IGNORE)
            input_ids[is_real] = labels[is_real] = stored
        starts = self._starts(samples, lengths) if self.position_ids else None
        if starts is not None:
            labels[starts] = IGNORE  # no document learns to predict the next
        if self.shift_labels:
            input_ids, labels = input_ids[:, :-1].copy(), labels[:, 1:].copy()
        batch = {"input_ids": input_ids, "labels": labels}
        if starts is not None:
            batch |= _boundaries(starts[:, : input_ids.shape[1]], self.varlen)
        return batch

    def _starts(self, samples: Sequence[Sample], lengths: Integers | None) -> Any:
        """True where a row, a document or the filler begins."""
        starts = np.zeros((self.batch_size, self.width), bool)
        starts[:, 0] = True
        inside: list[int] = []
        for row, (stretch, at) in enumerate(samples):
            found, first = stretch.document_starts or (), stretch.bounds[at]
            low = bisect_left(found, first)
            high = bisect_left(found, stretch.bounds[at + 1], low)
            inside += [start - first + row * self.width for start in found[low:high]]
        starts.put(inside, True)
        if lengths is not None:
            short = np.flatnonzero(lengths < self.width)
            starts[short, lengths[short]] = True
        return starts


def _boundaries(starts: Any, varlen: bool) -> NumpyBatch:
    firsts = np.flatnonzero(starts)
    lengths = np.diff(firsts, append=starts.size)
    positions = np.ones(starts.size, np.int64)
    positions[0], positions[firsts[1:]] = 0, 1 - lengths[:-1]
    positions.cumsum(out=positions)
    batch: NumpyBatch = {"position_ids": positions.reshape(starts.shape)}
    if varlen:
        bounds, longest = np.append(firsts, starts.size).astype(np.int32), int(lengths.max())
        batch |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds.copy()}
        batch |= {"max_length_q": longest, "max_length_k": longest}
    return batch
