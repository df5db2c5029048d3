"""Rows that are tokenized already: `input_ids`, with `labels` or a mask if they have one."""

from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.batch import Batch
from tokenmill.cells import to_column
from tokenmill.encoding.template import Field
from tokenmill.labels import IGNORE
from tokenmill.ragged import Ragged
from tokenmill.wording import excerpt

_Causes = dict[int, str]


def ready_columns(
    batch: Batch, input_ids: Field, labels: Field | None = None, loss_mask: Field | None = None
) -> tuple[dict[str, pa.Array], _Causes]:
    """The columns `input_ids` and `mask`, and why each bad row is bad."""
    ids, causes = integer_lists(input_ids, batch)
    field = labels or loss_mask
    if field is None:
        return {"input_ids": ids.to_column()}, causes
    marks, more = integer_lists(field, batch, (int, bool) if loss_mask else (int,))
    fits = marks.lengths == ids.lengths
    uneven = {
        row: f"{field.name} has {marks.lengths[row]} values, but there are {ids.lengths[row]} ids"
        for row in np.flatnonzero(~fits).tolist()
    }
    aligned = np.full(len(ids.values), IGNORE if labels else 0)
    aligned[np.repeat(fits, ids.lengths)] = marks.values[np.repeat(fits, marks.lengths)]
    if labels:
        mask, advice = aligned != IGNORE, "labels must be the ids themselves, unshifted, or -100"
        is_wrong = mask & (aligned != ids.values)
    else:
        mask, advice = aligned == 1, "a mask holds only 0 and 1"
        is_wrong = ~mask & (aligned != 0)
    wrong = {
        row: f"{field.name} has {aligned[at]} at position {at - ids.bounds[row]}, but {advice}"
        for row, at in ids.first_in_each(is_wrong).items()
    }
    columns = {"input_ids": ids.to_column(), "mask": Ragged(mask, ids.bounds).to_column()}
    return columns, wrong | uneven | more | causes


def integer_lists(
    field: Field, batch: Batch, kinds: tuple[type, ...] = (int,)
) -> tuple[Ragged, _Causes]:
    """A row that holds anything else comes out empty, with its cause."""
    field.check_present(batch)
    column = field.column(batch)
    if column is not None and _holds_integer_lists(column):
        return Ragged.of_column(column), {}
    values = field.values(batch)
    causes = {
        row: f"{field.name} must be a list of integers, but is {excerpt(value)}"
        for row, value in enumerate(values)
        if value is not None and not _is_list_of(value, kinds)
    }
    lists = [[] if row in causes else list(map(int, v or ())) for row, v in enumerate(values)]
    return Ragged.of_column(to_column(lists)), causes


def _holds_integer_lists(column: pa.Array) -> bool:
    is_list = isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and pa.types.is_integer(column.type.value_type) and not column.values.null_count


def _is_list_of(value: Any, kinds: tuple[type, ...]) -> bool:
    return isinstance(value, list) and all(type(n) in kinds and abs(n) < 2**63 for n in value)
