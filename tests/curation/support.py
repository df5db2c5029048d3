"""Apply cleaning steps to a few rows, without a job."""

import pyarrow as pa

from tokenmill.batch import ROW, Batch, BatchKey, Origin, Span
from tokenmill.cells import to_column
from tokenmill.curation.cleaning import Cleaner
from tokenmill.examples.formatting import Formatter
from tokenmill.shards.ledger import Ledger


def cleaned(steps, rows, metadata=(), **keys):
    """A row is a dict, or its text. `keys` say what its example is."""
    rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    columns = {name: to_column([row[name] for row in rows]) for name in rows[0]}
    columns[ROW] = pa.array(range(len(rows)), pa.uint32())
    origin = Origin((Span("rows", len(rows), None, str),), None, "", 1, 0)
    key, ledger = BatchKey(0, 0, "rows", 0), Ledger(rows_read=len(rows))
    formatter = Formatter.create(metadata=[f"{name}?" for name in metadata], **keys)
    batch = formatter.apply(Batch(key, pa.record_batch(columns), origin, ledger))
    return Cleaner.create(steps, ".").apply(batch)
