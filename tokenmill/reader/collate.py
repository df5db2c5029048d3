"""From samples to a batch of NumPy arrays, in the form that transformers' models take."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.labels import IGNORE
from tokenmill.reader.permute import Integers
from tokenmill.reader.samples import Stretch
from tokenmill.shards.columns import missing_cells, stored_leaf
from tokenmill.shards.index import ColumnType

Sample = tuple[Stretch, int]
NumpyBatch = dict[str, Any]


@dataclass(frozen=True)
class Rows:
    """What every kind of batch is told."""

    batch_size: int
    width: int | None  # tokens in a row, before any shift; None fits each batch's longest
    multiple: int  # of a fitted width
    dtype: np.dtype[Any]
    pad_id: int

    def gather(self, samples: Sequence[Sample]) -> tuple[Any, Any | None, list[int]]:
        """The samples' tokens end to end, their mask if any has one, and every row's length."""
        rows = [s.tokens[s.bounds[at] : s.bounds[at + 1]] for s, at in samples]
        lengths = [*map(len, rows), *[0] * (self.batch_size - len(rows))]
        tokens = np.frombuffer(b"".join(rows), self.dtype)
        if all(stretch.mask is None for stretch, _ in samples):
            return tokens, None, lengths
        masks = [
            b"\1" * length if s.mask is None else s.mask[s.bounds[at] : s.bounds[at + 1]]
            for (s, at), length in zip(samples, lengths, strict=False)
        ]
        return tokens, np.frombuffer(b"".join(masks), bool), lengths

    def real_places(self, lengths: Any, width: int | None, extra: int = 0) -> Any:
        """Which places of a batch hold tokens. `extra` places are outside the multiple."""
        needed = max(int(np.max(lengths)) - extra, 1)
        fitted = needed + -needed % self.multiple + extra
        return np.arange(width or fitted) < np.asarray(lengths)[:, None]


def padded(values: Any, is_real: Any, filler: int) -> Integers:
    rows = np.full(is_real.shape, filler, np.int64)
    rows[is_real] = values
    return rows


@dataclass(frozen=True)
class CausalCollator:
    rows: Rows
    shift_labels: bool
    position_ids: bool
    varlen: bool
    attention_mask: bool

    def collate(self, samples: Sequence[Sample]) -> NumpyBatch:
        """Missing rows and the ends of short ones are filled, and never trained on."""
        rows, shift = self.rows, int(self.shift_labels)
        tokens, mask, lengths = rows.gather(samples)
        input_ids: Any
        if mask is None and rows.width and len(tokens) == rows.batch_size * rows.width:
            input_ids = tokens.astype(np.int64).reshape(rows.batch_size, rows.width)
            labels, is_real = input_ids.copy(), None
        else:
            is_real = rows.real_places(lengths, rows.width, extra=shift)
            input_ids = padded(tokens, is_real, rows.pad_id)
            is_target = is_real if mask is None else padded(mask, is_real, False).astype(bool)
            labels = np.where(is_target, input_ids, IGNORE)
        starts = _starts(samples, lengths, labels.shape[1]) if self.position_ids else None
        if starts is not None:
            labels[starts] = IGNORE  # no document learns to predict the next
        if shift:
            input_ids, labels = input_ids[:, :-1].copy(), labels[:, 1:].copy()
        batch = {"input_ids": input_ids, "labels": labels}
        if starts is not None:
            batch |= _boundaries(starts[:, : input_ids.shape[1]], self.varlen)
        elif self.attention_mask:
            is_real = np.ones(input_ids.shape, bool) if is_real is None else is_real
            batch["attention_mask"] = is_real[:, : input_ids.shape[1]].astype(np.int64)
        return batch


@dataclass(frozen=True)
class PairCollator:
    """A pair is stored as one document, whose targets are the decoder's side."""

    rows: Rows
    has_decoder: bool
    decoder_start_id: int
    label_filler: int

    def collate(self, samples: Sequence[Sample]) -> NumpyBatch:
        rows = self.rows
        tokens, mask, lengths = rows.gather(samples)
        is_target = np.zeros(len(tokens), bool) if mask is None else mask
        targets_before = np.concatenate([[0], np.cumsum(is_target)])
        decoder_lengths = np.diff(targets_before[np.cumsum([0, *lengths])])
        is_real = rows.real_places(np.subtract(lengths, decoder_lengths), rows.width)
        batch = {
            "input_ids": padded(tokens[~is_target], is_real, rows.pad_id),
            "attention_mask": is_real.astype(np.int64),
        }
        if self.has_decoder:
            is_real = rows.real_places(decoder_lengths, None)
            inputs = np.roll(padded(tokens[is_target], is_real, rows.pad_id), 1, axis=1)
            inputs[:, 0] = self.decoder_start_id
            batch["labels"] = padded(tokens[is_target], is_real, self.label_filler)
            batch["decoder_input_ids"] = inputs
        return batch


def kept_cells(
    samples: Sequence[Sample], columns: Mapping[str, ColumnType], batch_size: int, is_packed: bool
) -> NumpyBatch:
    """A column of numbers is one array. Anything else is a list, with an item for each row."""
    batch: NumpyBatch = {}
    for name, column in columns.items():
        cells = [stretch.cells[name][at] for stretch, at in samples if stretch.cells]
        shape = ColumnType(stored_leaf(column), column.depth + is_packed)
        cells += list(missing_cells(shape, 0, batch_size - len(cells)))
        batch[name] = cells if shape.depth or column.leaf == "text" else np.array(cells)
    return batch


def _starts(samples: Sequence[Sample], lengths: list[int], width: int) -> Any:
    """True where a row, a document or the filler begins."""
    starts = np.zeros((len(lengths), width), bool)
    starts[:, 0] = True
    inside = [row * width + length for row, length in enumerate(lengths) if length < width]
    for row, (stretch, at) in enumerate(samples):
        found, first = stretch.document_starts or (), stretch.bounds[at]
        low = bisect_left(found, first)
        high = bisect_left(found, stretch.bounds[at + 1], low)
        inside += [start - first + row * width for start in found[low:high]]
    starts.put(inside, True)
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
