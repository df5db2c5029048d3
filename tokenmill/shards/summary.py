"""What a dataset holds, for people and for programs."""

from typing import Any

import msgspec

from tokenmill.shards.columns import describe
from tokenmill.shards.dataset import Shards
from tokenmill.shards.inputs import Inputs, read_inputs
from tokenmill.shards.ledger import Ledger
from tokenmill.wording import bytes_text, counted

_LITDATA_BLOCK = 2049  # a common block size, to show what litdata would leave out
_MOST_PROBLEMS_SHOWN = 10


def summarize(shards: Shards) -> dict[str, Any]:
    """The result of `tokenmill inspect --json`."""
    chunks, metadata = shards.index.chunks, shards.index.tokenmill
    unaccounted = Ledger(
        rows_read=shards.documents, documents=shards.documents, tokens=shards.tokens
    )
    inputs = read_inputs(shards.folder, metadata) if metadata else Inputs([], [], [], [])
    kind = shards.index.content.kind if shards.index.content else "text"
    packs, pack_length = (
        sum(c.packs for c in chunks),
        shards.index.content and shards.index.content.pack_length,
    )
    left_out = sum((chunk.dim or 0) % _LITDATA_BLOCK for chunk in chunks)
    return {
        "format_version": metadata and metadata.format_version,
        "kind": kind,
        **msgspec.to_builtins(metadata.ledger if metadata else unaccounted),
        "dtype": shards.dtype.name,
        "chunks": len(chunks),
        "bytes": sum(chunk.chunk_bytes for chunk in chunks),
        "tokenizer": msgspec.to_builtins(metadata and metadata.content.tokenizer),
        "packs": packs,
        "pack_length": pack_length,
        "pack_fill": shards.tokens / (packs * pack_length) if packs and pack_length else None,
        "columns": {n: describe(c) for n, c in (metadata.columns if metadata else {}).items()},
        "damaged_files": [
            {"source": f.source + 1, "path": f.path, "rows_kept": f.rows, "cause": f.damage}
            for f in inputs.files
            if f.damage
        ],
        "sources": _sources(inputs),
        "bad_rows": [
            {"source": p.source + 1, "path": p.path, "row": p.row, "cause": p.cause}
            for p in inputs.problems
        ],
        "litdata": {"block_size": _LITDATA_BLOCK, "tokens_left_out": left_out}
        if kind == "text"
        else None,
    }


def _sources(inputs: Inputs) -> list[dict[str, Any]]:
    paths: dict[int, dict[str, None]] = {record.source: {} for record in inputs.sources}
    for file in inputs.files:
        paths.setdefault(file.source, {})[file.path] = None
    return [
        {
            "source": record.source + 1,
            "hub": record.hub,
            "files": len(paths[record.source]),
            "first_file": next(iter(paths[record.source]), None),
            **msgspec.to_builtins(record.ledger),
        }
        for record in inputs.sources
    ]


def report(summary: dict[str, Any]) -> str:
    """The result of `tokenmill inspect`."""
    rows = [
        ("kind", summary["kind"].replace("_", " ")),
        ("documents", f"{summary['documents']:,}"),
        ("tokens", f"{summary['tokens']:,} ({summary['dtype']})"),
        ("chunks", f"{summary['chunks']:,} ({bytes_text(summary['bytes'])})"),
        *([("packs", _packs_text(summary))] if summary["packs"] else []),
        *(("column", f"{name}: {kind}") for name, kind in summary["columns"].items()),
        ("rows read", f"{summary['rows_read']:,}"),
        *([("rows added", f"{summary['rows_added']:,}")] if summary["rows_added"] else []),
        ("dropped", _by_reason(summary["dropped"]) or "none"),
        *([("changes", _by_reason(summary["changes"]))] if summary["changes"] else []),
        ("tokenizer", _tokenizer_text(summary["tokenizer"])),
        *((f"source {each['source']}", _source_text(each)) for each in summary["sources"]),
        *(
            (
                "damaged",
                f"{each['path']}, after {counted(each['rows_kept'], 'row')}: {each['cause']}",
            )
            for each in summary["damaged_files"]
        ),
        *(
            ("bad row", f"{each['path']}, row {each['row']}: {each['cause']}")
            for each in summary["bad_rows"][:_MOST_PROBLEMS_SHOWN]
        ),
    ]
    if len(summary["bad_rows"]) > _MOST_PROBLEMS_SHOWN:
        rows.append(("", "--json lists the other bad rows"))
    if loss := summary["litdata"]:
        share = loss["tokens_left_out"] / (summary["tokens"] or 1)
        left_out = f"{counted(loss['tokens_left_out'], 'token')} ({share:.2%})"
        rows.append(("litdata", f"would leave out {left_out} in blocks of {loss['block_size']:,}"))
    return "\n".join(f"{name:<11}{text}" for name, text in rows)


def one_line(shards: Shards) -> str:
    ledger = shards.index.tokenmill.ledger if shards.index.tokenmill else Ledger()
    notes = {"dropped": _by_reason(ledger.dropped), "changes": _by_reason(ledger.changes)}
    return (
        f"{shards.folder}: {counted(shards.documents, 'document')}, "
        f"{counted(shards.tokens, 'token')} in {counted(len(shards.index.chunks), 'chunk')}"
    ) + "".join(f"; {name}: {text}" for name, text in notes.items() if text)


def _packs_text(summary: dict[str, Any]) -> str:
    return "{packs:,} of {pack_length:,} tokens, {pack_fill:.2%} full".format(**summary)


def _by_reason(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())


def _tokenizer_text(info: dict[str, Any] | None) -> str:
    if info is None:
        return "not recorded"
    roles = [
        f"{r.upper()} {info[f'{r}_id']}" for r in ("bos", "eos") if info[f"{r}_id"] is not None
    ]
    return ", ".join(
        [counted(info["vocab_size"], "id"), *roles, f"vocabulary {info['vocabulary'][:12]}"]
    )


def _source_text(source: dict[str, Any]) -> str:
    more = f" and {source['files'] - 1:,} more" if source["files"] > 1 else ""
    amounts = f"{counted(source['documents'], 'document')}, {counted(source['tokens'], 'token')}"
    hub = f"{source['hub']}, " if source["hub"] else ""
    return f"{hub}{source['first_file']}{more}: {amounts}"
