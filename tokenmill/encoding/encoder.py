"""Turn a batch's examples into the ids that are stored."""

from dataclasses import dataclass, replace

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.batch import Batch, reject, with_only
from tokenmill.cells import TEXT
from tokenmill.encoding.examples import IdsRule
from tokenmill.encoding.template import Field
from tokenmill.encoding.tokenizer import Tokenizer, text_engine
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.ragged import Ragged, runs
from tokenmill.shards.index import Content, TokenType
from tokenmill.wording import listing

Delimiter = bool | str | None  # on, off, a token's name, or the default

_TEXT_BYTES_A_CALL = 1 << 20  # stays in the processor's cache


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer | None
    bos: Delimiter
    eos: Delimiter
    content: Content

    @classmethod
    def create(
        cls, tokenizer: Tokenizer | None, bos: Delimiter, eos: Delimiter, dtype: TokenType | None
    ) -> "Encoder":
        if dtype not in (None, "uint16", "int32"):
            raise UsageError(f"dtype must be 'uint16' or 'int32', not {dtype!r}.")
        if tokenizer is None:
            if bos or eos:
                raise UsageError("bos and eos need a tokenizer. Name one, or leave them out.")
            return cls(None, bos, eos, Content(dtype or "int32", None))
        info = tokenizer.info
        fits = info.vocab_size <= 2**16
        if dtype == "uint16" and not fits:
            raise UsageError(
                f"dtype uint16 cannot hold the tokenizer's {info.vocab_size:,} ids. Use int32."
            )
        for role, setting in {"bos": bos, "eos": eos}.items():
            if isinstance(setting, str):
                named = {f"{role}_id": tokenizer.token_id(setting, role)}
                info = msgspec.structs.replace(info, **named)
        encoder = cls(tokenizer, bos, eos, Content(dtype or ("uint16" if fits else "int32"), info))
        encoder.delimiters(by_default=False)
        return encoder

    def delimiters(self, by_default: bool) -> tuple[int | None, int | None]:
        """The ids put before and after each example. Only text gets them by default."""
        if self.tokenizer is None:
            if by_default:
                raise UsageError("Text needs a tokenizer: a hub id, a folder or a tokenizer.json.")
            return None, None
        eos = self._id_of("eos") if self.eos or (self.eos is None and by_default) else None
        if self.bos is not None or not by_default:
            return (self._id_of("bos") if self.bos else None), eos
        prefix = self.tokenizer.usual_prefix
        if len(prefix) > 1:
            raise UsageError(
                f"The tokenizer puts {len(prefix)} tokens before each text. "
                "Set bos to the one that you want, or to false."
            )
        return (prefix[0] if prefix else None), eos

    def _id_of(self, role: str) -> int:
        id_: int | None = getattr(self.content.tokenizer, f"{role}_id")
        if id_ is None:
            controls = self.tokenizer.controls if self.tokenizer else {}
            raise UsageError(
                f"The tokenizer names no {role.upper()} token. Which should it be? Set {role} "
                f"(--{role} on the command line) to a token, or to false for none. "
                f"Its special tokens are {listing(controls)}."
            )
        return id_

    def encode(self, batch: Batch) -> Batch:
        names = batch.rows.schema.names
        if "input_ids" in names:
            batch = self._check_ids(IdsRule(Field("input_ids")).apply(batch))
        elif "text" in names:
            batch = self._encode_text(batch)
        elif len(batch):
            raise TokenmillError(
                f"Tokenize needs the column 'text' or 'input_ids', but got {listing(names)}. "
                "Put Format before it."
            )
        definition = self.tokenizer and self.tokenizer.definition
        carried = definition if isinstance(definition, bytes) else b""
        return replace(batch, content=self.content, tokenizer=carried)

    def _encode_text(self, batch: Batch) -> Batch:
        bos, eos = self.delimiters(by_default=True)
        assert self.tokenizer is not None
        engine, dtype = text_engine(self.tokenizer), self.content.dtype
        column = batch.rows["text"]
        if column.type not in (TEXT, pa.string(), pa.null()):
            raise TokenmillError(f"The column 'text' holds {column.type}. Put Format first.")
        column = column.cast(TEXT).fill_null("") if column.null_count else column.cast(TEXT)
        before, after = (np.array([] if i is None else [i], np.int64) for i in (bos, eos))
        pieces, lengths = [np.empty(0, dtype)], list[int]()
        sizes = Ragged.of_lengths(before, pc.binary_length(column).to_numpy())
        for start, stop in runs(sizes.bounds, _TEXT_BYTES_A_CALL):
            encoded = engine.encode(column[start:stop].to_pylist())
            lengths += map(len, encoded)
            parts = [np.concatenate([after, before])] * (2 * len(encoded) + 1)
            parts[0], parts[1::2], parts[-1] = before, encoded, after
            pieces.append(np.concatenate(parts, dtype=dtype, casting="unsafe"))
        counts = np.array(lengths, np.int64)
        ids = Ragged.of_lengths(np.concatenate(pieces), counts + len(before) + len(after))
        return with_only(batch, {"input_ids": ids.to_column()}).filter(counts > 0, "empty")

    def _check_ids(self, batch: Batch) -> Batch:
        info = self.content.tokenizer
        limit = info.vocab_size if info else np.iinfo(self.content.dtype).max + 1
        holder = "the tokenizer's" if info else f"what {self.content.dtype} holds:"
        ids = Ragged.of_column(batch.rows["input_ids"])
        outside = np.flatnonzero((ids.values < 0) | (ids.values >= limit))
        rows, firsts = np.unique(ids.rows_of(outside), return_index=True)
        causes = {
            int(row): f"the id {id_} is outside {holder} 0 to {limit - 1}"
            for row, id_ in zip(rows, ids.values[outside[firsts]], strict=True)
        }
        batch = reject(batch, causes)
        batch = batch.filter(Ragged.of_column(batch.rows["input_ids"]).lengths > 0, "empty")
        ids = Ragged.of_column(batch.rows["input_ids"])
        stored = Ragged(ids.values.astype(self.content.dtype), ids.bounds)
        column = stored.between(*self.delimiters(by_default=False)).to_column()
        return batch.with_column("input_ids", column)
