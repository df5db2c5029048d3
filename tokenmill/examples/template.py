"""Text templates such as `{title}\\n{meta.body}`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.batch import Batch
from tokenmill.cells import SURROGATE, TEXT
from tokenmill.errors import UsageError
from tokenmill.fields import Field

_PART = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[{}]|[^{}]+")


@dataclass(frozen=True)
class Template:
    literals: tuple[str, ...]  # one before each field, and one at the end
    fields: tuple[Field, ...]

    @classmethod
    def parse(cls, text: str, may_be_constant: bool = False) -> "Template":
        if SURROGATE.search(text):
            raise UsageError(f"The template {text!r} is not valid Unicode. Write it in UTF-8.")
        literals, fields = [""], []
        for part in _PART.findall(text):
            if part in ("{", "}", "{}", "{?}"):
                raise UsageError(
                    f"The template {text!r} has a stray {part!r}. Write {{column}} for a column, "
                    "and {{ or }} for a brace."
                )
            if part.startswith("{") and part != "{{":
                fields.append(Field.parse(part[1:-1]))
                literals.append("")
            else:
                literals[-1] += part[0] if part in ("{{", "}}") else part
        if not fields and not may_be_constant:
            raise UsageError(
                f"The template {text!r} names no column. Put the name in braces: '{{{text}}}'."
            )
        return cls(tuple(literals), tuple(fields))

    @property
    def identity(self) -> object:
        return {"literals": self.literals, "fields": [field.identity for field in self.fields]}

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for field in self.fields for name in field.columns))

    @property
    def only_field(self) -> Field | None:
        """The field, if the template adds nothing but white space to it."""
        is_alone = len(self.fields) == 1 and not "".join(self.literals).strip()
        return self.fields[0] if is_alone else None

    def render(
        self,
        batch: Batch,
        causes: dict[int, str],
        as_text: Callable[[Field, Any], str] | None = None,
    ) -> tuple[pa.Array, pa.Array]:
        """Each row's text, and whether any of its fields held something. Bad rows join `causes`."""
        if not self.fields:
            constant = pa.scalar(self.literals[0], TEXT)
            return pa.repeat(constant, len(batch)), pa.repeat(True, len(batch))
        cells = [
            field.texts(batch, causes, as_text and partial(as_text, field)) for field in self.fields
        ]
        filled = pc.greater(pc.max_element_wise(*map(pc.binary_length, cells)), 0)
        if self.literals == ("", ""):
            return cells[0], filled
        *before, last = (pa.scalar(literal, TEXT) for literal in self.literals)
        parts = [part for pair in zip(before, cells, strict=True) for part in pair]
        return pc.binary_join_element_wise(*parts, last, pa.scalar("", TEXT)), filled

    def pieces(self, batch: Batch, as_text: Callable[[Field, Any], str]) -> pa.Array:
        """Give each row a list of the template's own texts, with the cells between them."""
        columns = [[self.literals[0]] * len(batch)]
        for field, literal in zip(self.fields, self.literals[1:], strict=True):
            cells = field.texts(batch, {}, partial(as_text, field)).to_pylist()
            columns += [cells, [literal] * len(batch)]
        return pa.array(zip(*columns, strict=True), pa.large_list(TEXT))
