"""Pick each row's example out of its columns, under the names that tokenizing expects."""

from dataclasses import dataclass

import pyarrow as pa

from tokenmill.batch import Batch, reject, with_only
from tokenmill.cells import to_column
from tokenmill.encoding.template import Field, Template
from tokenmill.errors import UsageError
from tokenmill.wording import excerpt


@dataclass(frozen=True)
class TextRule:
    text: Template

    @property
    def columns(self) -> tuple[str, ...]:
        return self.text.columns

    def apply(self, batch: Batch) -> Batch:
        text, filled = self.text.render(batch)
        return with_only(batch, {"text": text}).filter(filled, "empty")


@dataclass(frozen=True)
class IdsRule:
    input_ids: Field

    @property
    def columns(self) -> tuple[str, ...]:
        return self.input_ids.columns

    def apply(self, batch: Batch) -> Batch:
        ids, causes = integer_lists(self.input_ids, batch)
        return reject(with_only(batch, {"input_ids": ids}), causes)


Rule = TextRule | IdsRule


def make_rule(text: str | None = None, input_ids: str | None = None) -> Rule:
    if text is not None and input_ids is not None:
        raise UsageError("Give either text or input_ids, not both.")
    if input_ids is not None:
        return IdsRule(Field.parse(input_ids))
    return TextRule(Template.parse("{text}" if text is None else text))


def integer_lists(field: Field, batch: Batch) -> tuple[pa.Array, dict[int, str]]:
    """The field as lists of integers, and why each row that is something else is bad."""
    field.check_present(batch)
    column = field.column(batch)
    if column is not None and _holds_integer_lists(column):
        return column, {}
    values = field.values(batch)
    causes = {
        row: f"{field.name} must be a list of integers, but is {excerpt(value)}"
        for row, value in enumerate(values)
        if value is not None and not _is_integer_list(value)
    }
    return to_column([[] if at in causes else v or [] for at, v in enumerate(values)]), causes


def _holds_integer_lists(column: pa.Array) -> bool:
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    return is_list and pa.types.is_integer(column.type.value_type) and not column.values.null_count


def _is_integer_list(value: object) -> bool:
    return isinstance(value, list) and all(type(n) is int and abs(n) < 2**63 for n in value)
