"""The step that turns each example into the ids that are stored."""

import json
from dataclasses import dataclass, replace

import msgspec

from tokenmill.batch import METADATA, RAW_ROW, ROW, SPLIT, Batch, with_notice
from tokenmill.errors import TokenmillError
from tokenmill.examples.kinds import KINDS, kind_of
from tokenmill.examples.kinds.kind import Kind
from tokenmill.examples.lengths import without_untrainable
from tokenmill.examples.special import with_special_tokens
from tokenmill.shards.kinds import STORED_KINDS
from tokenmill.tokenizing.encoder import Encoder
from tokenmill.trail import ended, settled
from tokenmill.wording import listing


@dataclass(frozen=True)
class ExampleEncoder:
    encoder: Encoder
    stored_as: str | None = None  # A recipe sets this, since its sources' own kinds may differ.

    @property
    def shown(self) -> dict[str, object]:
        encoder = self.encoder
        ids = {"bos": encoder.bos, "eos": encoder.eos, "dtype": encoder.content.dtype}
        return {"tokenizer": encoder.location, **ids}

    def apply(self, batch: Batch) -> Batch:
        batch = self._encode(settled(batch))
        kind = KINDS[batch.kind or "text"]
        return batch if kind.is_stored else ended(batch, "tokenize", self._written(kind))

    def _written(self, kind: Kind) -> dict[str, object]:
        """The index names the tokenizer by its content, since a copy may lie anywhere."""
        encoder, chat = self.encoder, self.encoder.chat
        written: dict[str, object] = {"dtype": encoder.content.dtype}
        if kind.uses_chat_template and chat:
            return written | {"template_variables": json.loads(chat.own_variables) or None}
        bos, eos = encoder.delimiters(by_default=bool(kind.templates and encoder.tokenizer))
        return written | {"bos": bos is not None, "eos": eos is not None}

    def _encode(self, batch: Batch) -> Batch:
        encoder, kind = self.encoder, kind_of(batch)
        if kind is None:
            names = listing(batch.rows.schema.names)
            raise TokenmillError(f"Tokenize found no example in {names}. Put Format first.")
        has_text = kind.templates or kind.uses_chat_template
        if has_text and len(batch) and encoder.tokenizer and encoder.tokenizer.notice:
            batch = with_notice(batch, encoder.tokenizer.notice)
        batch = kind.encode(*with_special_tokens(encoder, batch, kind))
        stored_as = self.stored_as or kind.stored_as
        has_kept_columns = any(
            name not in (ROW, RAW_ROW, SPLIT, "input_ids") and not name.startswith(METADATA)
            for name in batch.rows.schema.names
        )
        if stored_as == "text" and has_kept_columns:
            stored_as = "examples"
        start = encoder.decoder_start_id if STORED_KINDS[stored_as].has_encoder else None
        content = msgspec.structs.replace(encoder.content, kind=stored_as, decoder_start_id=start)
        tokenizer = encoder.tokenizer.definition if encoder.tokenizer else b""
        batch = replace(batch, kind=kind.name, content=content, tokenizer=tokenizer)
        return batch if kind.is_stored else without_untrainable(batch)
