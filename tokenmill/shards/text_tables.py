"""The bytes of a dataset of text: tables of one schema, as Parquet or as JSON Lines."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.shards.index import ColumnType

Columns = Mapping[str, ColumnType]

_MESSAGE = pa.struct({"role": pa.string(), "content": pa.string()})
_ARROW_LEAVES = {
    "none": pa.null(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "float": pa.float64(),
    "text": pa.string(),
    "message": _MESSAGE,
}
_NUMBERS: dict[str, Callable[[Any], Any]] = {"bool": bool, "int": int, "float": float}
_GROUP_BYTES = 8 << 20  # Readers load a whole row group at once.


def arrow_type(column: ColumnType) -> pa.DataType:
    found = _ARROW_LEAVES[column.leaf]
    for _ in range(column.depth):
        found = pa.list_(found)
    return found


def type_of_array(array: pa.Array) -> ColumnType:
    """Reverse `arrow_type`. Nulls are stored as they are, so they change no type."""
    depth = 0
    while pa.types.is_list(array.type):
        array, depth = array.flatten(), depth + 1
    known = {pa.large_string(): "text"} | {own: leaf for leaf, own in _ARROW_LEAVES.items()}
    leaf: Any = known[array.type]
    ends = pc.min_max(array).as_py().values() if leaf == "int" else ()
    return ColumnType(leaf, depth, is_wide=any(abs(each or 0) > 2**53 for each in ends))


def typed_array(values: Sequence[Any], column: ColumnType) -> pa.Array:
    """The values may be numbers of another type, as long as the column's holds them exactly."""
    if column.leaf in _NUMBERS:
        values = _converted(values, _NUMBERS[column.leaf])
    return pa.array(values, arrow_type(column))


def _converted(value: Any, number: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [_converted(item, number) for item in value]
    return None if value is None else number(value)


def conformed(rows: pa.Table, columns: Columns) -> pa.Table:
    """Give the rows exactly these columns and types. A column that they lack is null."""

    def array(name: str, column: ColumnType) -> pa.Array:
        if name not in rows.schema.names:
            return pa.nulls(rows.num_rows, arrow_type(column))
        if rows[name].type in (arrow_type(column), pa.large_string()):
            return rows[name].cast(arrow_type(column))
        return typed_array(rows[name].to_pylist(), column)

    return pa.table({name: array(name, column) for name, column in columns.items()})


def encode_tables(tables: Iterable[tuple[pa.Table, int]], text_format: str) -> memoryview:
    """Make one file of these tables, each of which comes with about its size.

    Equal tables give equal bytes, however their columns are cut up.
    """
    sink = io.BytesIO()
    if text_format == "jsonl":
        encoder = msgspec.json.Encoder()
        for rows, _ in tables:
            sink.writelines(
                encoder.encode_lines(some.to_pylist()) for some in rows.to_batches(1024)
            )
        return sink.getbuffer()
    with ExitStack() as stack:
        writer = None
        for rows, weight in tables:
            writer = writer or stack.enter_context(_parquet_writer(sink, rows.schema))
            groups = max(round(weight / _GROUP_BYTES), 1)
            writer.write_table(rows.combine_chunks(), -(-rows.num_rows // groups))
    return sink.getbuffer()


def _parquet_writer(sink: io.BytesIO, schema: pa.Schema) -> Any:
    import pyarrow.parquet as pq

    # The statistics of a column of text would hold two whole documents, and help no query.
    numbers = [field.name for field in schema if pa.types.is_primitive(field.type)]
    return pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        use_dictionary=False,
        write_statistics=numbers,
        store_schema=False,
    )


def decode_table(data: bytes | memoryview, text_format: str) -> pa.Table:
    """Read back what `encode_tables` gave. From JSON, the types are those of the values."""
    if text_format == "jsonl":
        return pa.Table.from_pylist(msgspec.json.Decoder().decode_lines(data))
    import pyarrow.parquet as pq

    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
