"""From rows to examples, and from examples to token ids."""

import os
from collections.abc import Mapping
from functools import partial

import apache_beam as beam

from tokenmill.batch import Batch
from tokenmill.encoding.encoder import Delimiter, Encoder
from tokenmill.encoding.examples import Rule, make_rule
from tokenmill.encoding.tokenizer import load_tokenizer
from tokenmill.shards.index import TokenType
from tokenmill.transforms.plumbing import batch_step


class Format(beam.PTransform):
    """Reduce each row to the column `text`, from a template, or `input_ids`, from a named column.

    Empty examples are dropped and counted.
    """

    def __init__(self, text: str | None = None, *, input_ids: str | None = None) -> None:
        super().__init__()
        self._rule = make_rule(text, input_ids)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        return batches | batch_step(self._rule.apply)


class Tokenize(beam.PTransform):
    """Turn the column `text` into `input_ids`, or check ready ids. The tokenizer loads at once."""

    def __init__(
        self,
        tokenizer: str | os.PathLike[str] | None = None,
        *,
        bos: Delimiter = None,
        eos: Delimiter = None,
        dtype: TokenType | None = None,
    ) -> None:
        super().__init__()
        loaded = None if tokenizer is None else load_tokenizer(os.fspath(tokenizer))
        self._encoder = Encoder.create(loaded, bos, eos, dtype)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        return batches | batch_step(self._encoder.encode)


def format_by_source(rules: Mapping[int, Rule]) -> beam.PTransform:
    """One step for all of a dataset's sources, so that they share one stage and its workers."""
    return batch_step(partial(_apply_own_rule, rules))


def _apply_own_rule(rules: Mapping[int, Rule], batch: Batch) -> Batch:
    return rules[batch.key.source].apply(batch)
