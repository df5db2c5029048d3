"""The step that picks each row's example out of its columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.batch import (
    KEPT,
    METADATA,
    Batch,
    oversize_notice,
    reject,
    row_numbers,
    with_notice,
    with_only,
    without_blank_lines,
)
from tokenmill.cells import JSON, TEXT, plain_column, to_column, to_json_column, to_values
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.examples.conversation import Conversation
from tokenmill.examples.kinds import EXAMPLE_KEYS, KINDS, kind_with_keys
from tokenmill.examples.kinds.chats import VARIABLES, json_column
from tokenmill.examples.kinds.kind import Kind
from tokenmill.examples.oversize import oversize_rows
from tokenmill.examples.shapes import UNREAD_ADVICE, known_shape_error, with_unread_notices
from tokenmill.examples.special import PIECES, SETTING, setting_column
from tokenmill.examples.structures import Structures
from tokenmill.examples.template import Template
from tokenmill.fields import USUAL_JOIN, Field
from tokenmill.settings import Text, convert
from tokenmill.shards.columns import common_type, type_of
from tokenmill.shards.index import ColumnType
from tokenmill.tokenizing.special import SpecialTokens
from tokenmill.trail import in_step
from tokenmill.wording import excerpt, listing, suggestion

_BATCH_KEYS = {
    "input_ids",
    "labels",
    "position_ids",
    "attention_mask",
    "decoder_input_ids",
    "row_mask",
}
_JOINED = Field("the joined conversation", optional=True)


@dataclass(frozen=True)
class Formatter:
    kind: Kind
    templates: dict[str, Template]
    fields: dict[str, Field]
    options: dict[str, Any]
    keep: tuple[Field, ...]
    join_lists: str | None = None  # None is the usual join, with a notice where it looks wrong.
    as_json: bool = False
    conversation: Conversation | None = None  # It stands for the field `messages`.
    special_tokens: SpecialTokens | None = (
        None  # None is none, with a notice where text spells one.
    )
    variables: Field | None = None  # It holds each row's variables for the chat template.
    metadata: tuple[Field, ...] = ()
    is_default: bool = False  # whether no key said what the example is
    written: tuple[tuple[str, Any], ...] = ()  # its keys as a recipe gives them

    @classmethod
    def create(
        cls,
        keep: Sequence[str] = (),
        join_lists: str | None = None,
        as_json: bool = False,
        special_tokens: Any = None,
        template_variables: str | None = None,
        metadata: Sequence[str] = (),
        **keys: Any,
    ) -> "Formatter":
        """With no key, the example is `{text}`. With `text=False`, it is only the kept columns."""
        given = {name: value for name, value in keys.items() if value not in (None, False)}
        names_no_column = all(any(name in k.options for k in KINDS.values()) for name in given)
        is_default = names_no_column and keys.get("text") is not False
        if is_default:
            given["text"] = "{text}"
        kind = _kind_for(given)
        given = {name: convert(value, kind.keys[name], name) for name, value in given.items()}
        kept = _fields("keep", keep)
        if kind.columns and (taken := _BATCH_KEYS & {field.name for field in kept}):
            raise UsageError(
                f"A batch has its own {min(taken)!r}. Keep that column under another name."
            )
        joined = None if join_lists == USUAL_JOIN else join_lists
        described = sorted({field.name for field in _fields("metadata", metadata)})
        written = given | {
            "keep": keep or None,
            "metadata": described or None,
            "join_lists": joined,
        }
        options = {name: given.pop(name) for name in kind.options if name in given}
        templates = {name: Template.parse(given.pop(name)) for name in kind.templates}
        is_joined = isinstance(given.get("messages"), list)
        conversation = Conversation.parse(given.pop("messages")) if is_joined else None
        fields = {n: Field.parse(given[n].strip("{}")) for n in kind.keys if n in given}
        special, variables = (
            _special_tokens(kind, special_tokens),
            _variables(kind, template_variables),
        )
        return cls(
            kind,
            templates,
            fields,
            options,
            kept,
            join_lists,
            as_json,
            conversation,
            special,
            variables,
            _fields("metadata", metadata),
            is_default,
            written=(
                *sorted(written.items()),
                ("special_tokens", special),
                ("template_variables", template_variables),
            ),
        )

    @property
    def identity(self) -> object:
        join = {} if self.join_lists in (None, USUAL_JOIN) else {"join_lists": self.join_lists}
        added = {
            "messages": self.conversation and self.conversation.identity,
            "metadata": sorted({field.name for field in self.metadata}),
            "special_tokens": self.special_tokens,
            "template_variables": self.variables and self.variables.identity,
        }
        return {
            "shape": self.kind.name,
            "templates": {name: template.identity for name, template in self.templates.items()},
            "fields": {name: field.identity for name, field in self.fields.items()},
            "keep": [field.identity for field in self.keep],
            "train_on": "all",
            **self.options,
            **join,
            **{key: value for key, value in added.items() if value},
        }

    @property
    def shown(self) -> dict[str, object]:
        return {"kind": self.kind.name, "columns": ", ".join(self.columns), **self.options}

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for field in self._all_fields for name in field.columns))

    @property
    def required(self) -> tuple[tuple[str, ...], ...]:
        """The columns that can supply each field that has no question mark."""
        return tuple(field.columns for field in self._all_fields if not field.optional)

    @property
    def _all_fields(self) -> list[Field]:
        fields = [field for template in self.templates.values() for field in template.fields]
        fields += self.conversation.fields if self.conversation else []
        fields += [*self.fields.values(), *filter(None, [self.variables])]
        return [*fields, *self.keep, *self.metadata]

    @property
    def watched(self) -> tuple[str, ...]:
        """The columns that it does not read, though they usually belong to a conversation."""
        names = UNREAD_ADVICE if self.kind.uses_chat_template else ()
        return tuple(name for name in names if name not in self.columns)

    @property
    def is_text(self) -> bool:
        """Text gets BOS and EOS by default. Chats and ready ids bring their own."""
        return bool(self.templates)

    def apply(self, batch: Batch) -> Batch:
        return in_step(batch, "format", dict(self.written), self._format)

    def _format(self, batch: Batch) -> Batch:
        if self.is_default:
            _check_has_text(self.templates["text"], batch)
        if (template := self.templates.get("text")) and len(template.fields) == 1:
            batch = without_blank_lines(batch, template.fields[0].name)
        batch = with_unread_notices(batch, self.watched)
        columns, causes = _kept_columns(batch, self.keep)
        needed, structures = [], Structures(self.join_lists, self.as_json)
        for name, template in self.templates.items():
            columns[name], filled = template.render(batch, causes, structures.as_text)
            needed += [] if name in self.kind.may_be_empty else [filled]
        structures.check(batch, self.templates)
        rows, fields, options = batch, self.fields, self.options
        if self.conversation:
            only_last = options.get("train_on") == "last"
            joined = self.conversation.render(batch, causes, structures.as_text, only_last)
            needed.append(pc.not_equal(joined, ""))
            options = options | {"train_on": "all"} if only_last else options  # Weights say it now.
            structures.check_written(batch)
            rows, fields = batch.with_column(_JOINED.name, joined), {"messages": _JOINED, **fields}
        if self.kind.pick:
            picked, filled = self.kind.pick(rows, fields, options, causes)
            columns, needed = columns | picked, [*needed, filled]
        if self.variables:
            columns[VARIABLES] = json_column(self.variables, batch, causes)
        if self.special_tokens is not None:
            columns[SETTING] = setting_column(self.special_tokens, len(batch))
        for name, template in self.templates.items() if self.special_tokens == "template" else ():
            columns[PIECES + name] = template.pieces(batch, structures.as_text)
        texts = [column for column in columns.values() if column.type == TEXT]
        columns |= {METADATA + own.name: _metadata(batch, own, causes) for own in self.metadata}
        most = batch.origin.max_document_bytes
        if texts and (oversize := oversize_rows(texts, most)):
            span, _ = batch.origin.span_of(int(row_numbers(batch)[min(oversize)]))
            batch, causes = with_notice(batch, oversize_notice(most), span.name), oversize | causes
        examples = _usable(with_only(batch, columns), causes, needed)
        # Dropped rows are of more use to their owner as they were read.
        dropped = None if batch.dropped is None else _usable(batch, causes, needed).dropped
        return replace(examples, kind=self.kind.name, dropped=dropped)


def _fields(key: str, names: Sequence[str]) -> tuple[Field, ...]:
    if isinstance(names, str):
        raise UsageError(f"{key} must be a list of names, such as [{names!r}].")
    return tuple(map(Field.parse, names))


def _special_tokens(kind: Kind, given: Any) -> SpecialTokens | None:
    if given is None:
        return None
    setting: SpecialTokens = convert(given, SpecialTokens, "special_tokens")  # type: ignore[arg-type]
    if not kind.templates and not kind.uses_chat_template:
        raise UsageError("special_tokens goes with text, and this source has none.")
    if setting == "template" and kind.uses_chat_template:
        raise UsageError(
            "With messages, the chat template's own tokens are always real. Give special_tokens a "
            "list of those that the messages may spell, or leave it out."
        )
    return sorted(set(setting)) if isinstance(setting, list) else setting


def _variables(kind: Kind, column: str | None) -> Field | None:
    if column is None:
        return None
    if not kind.uses_chat_template:
        raise UsageError("template_variables goes with messages.")
    return Field.parse(convert(column, Text, "template_variables").strip("{}"))


def _check_has_text(template: Template, batch: Batch) -> None:
    try:
        template.fields[0].check_present(batch)
    except TokenmillError as error:
        raise known_shape_error(batch) or error from None


def _kind_for(given: Mapping[str, Any]) -> Kind:
    for name in given.keys() - EXAMPLE_KEYS.keys():
        raise UsageError(f"Unknown key {name!r}.{suggestion(name, EXAMPLE_KEYS)}")
    if kind := kind_with_keys(given):
        return kind
    for other in KINDS.values():
        for option in given.keys() & other.options.keys():
            if kind_with_keys(given.keys() - {option}):
                raise UsageError(f"{option} goes with {other.field_sets[0][0]}.")
    trained = (kind for kind in KINDS.values() if kind.stored_as != "prompts")
    forms = (" and ".join(k.templates + fields) for k in trained for fields in k.field_sets)
    hint = " For prompts alone, add train_on: none." if set(given) == {"prompt"} else ""
    raise UsageError(
        f"Give one kind of example: {listing(filter(None, forms))}. "
        f"Got {' and '.join(given)}.{hint}"
    )


def _usable(batch: Batch, causes: Mapping[int, str], needed: Sequence[pa.Array]) -> Batch:
    """Drop the bad rows, and those for which something that is needed is empty."""
    batch = reject(batch, causes)
    if not needed:
        return batch
    is_filled = np.logical_and.reduce([each.to_numpy(zero_copy_only=False) for each in needed])
    return batch.filter(np.delete(is_filled, list(causes)), "empty")


def _kept_columns(
    batch: Batch, keep: Sequence[Field]
) -> tuple[dict[str, pa.Array], dict[int, str]]:
    causes: dict[int, str] = {}
    columns = {}
    for field in keep:
        field.check_present(batch)
        columns[KEPT + field.name] = to_json_column(_storable(field, field.values(batch), causes))
    return columns, causes


def _metadata(batch: Batch, field: Field, causes: dict[int, str]) -> pa.Array:
    field.check_present(batch)
    try:
        column = plain_column(field.array(batch))
    except (TypeError, ValueError):  # such as the bytes of an image
        return to_column(_storable(field, field.values(batch), causes))
    if column.type != JSON:
        return column
    return to_column(_storable(field, to_values(column), causes))


def _storable(field: Field, values: list[Any], causes: dict[int, str]) -> list[Any]:
    """Blank the values that cannot share a column with the earlier ones, and say why."""
    so_far = ColumnType("none", 0)
    for row, value in enumerate(values):
        try:
            so_far = common_type(so_far, type_of(value))
        except ValueError as error:
            causes[row] = f"{field.name} is {excerpt(value)}, but {error}"
            values[row] = None
    return values
