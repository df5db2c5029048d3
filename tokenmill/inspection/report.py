"""What `tokenmill inspect` prints."""

from collections.abc import Iterator

from tokenmill.inspection.charts import share_text
from tokenmill.inspection.display import printable_line
from tokenmill.inspection.families import Summary
from tokenmill.inspection.funnel_text import matches_texts, names_in, notable, step_text
from tokenmill.inspection.lengths import NOT_RECORDED, lengths_rows
from tokenmill.inspection.making import settings_text, tokenizer_name
from tokenmill.shards.funnel import own_changes
from tokenmill.shards.kinds import STORED_KINDS
from tokenmill.shards.summary import by_reason
from tokenmill.shards.text_layout import FORMAT_NAMES
from tokenmill.wording import bytes_text, counted

_MOST_PROBLEMS_SHOWN = 10

Row = tuple[str, str]


def report(summary: Summary) -> str:
    """Describe one dataset, or a folder of them. The text is safe for a terminal."""
    if "datasets" not in summary:
        return "\n".join(_lines(_dataset(summary)))
    lines = [*_table(summary["datasets"]), "", *_lines([*_amounts(summary), *_ledger(summary)])]
    for name, each in summary["datasets"].items():
        if not STORED_KINDS[each["kind"]].is_stream and (measures := list(_measures(each))):
            lines += ["", printable_line(name), *_lines([*measures, *_sources(each)])]
    # The splits of a dataset have one funnel.
    funnels: dict[tuple[str, tuple[Row, ...]], list[str]] = {}
    for name, each in summary["datasets"].items():
        is_split = "other_split" in each["dropped"]
        if rows := tuple(_funnel(each)):
            funnels.setdefault((name.rpartition("/")[0] if is_split else name, rows), []).append(
                name
            )
    for (_, own), names in funnels.items():
        lines += ["", printable_line(", ".join(names)), *_lines(list(own))]
    return "\n".join(lines)


def _lines(rows: list[Row]) -> list[str]:
    return [printable_line(f"{name:<11}{text}") for name, text in rows]


def _table(datasets: dict[str, Summary]) -> Iterator[str]:
    rows = [("dataset", "kind", "documents", "tokens")] + [
        (
            printable_line(name),
            kind_text(each),
            f"{each['documents']:,}",
            "-" if is_text(each) else f"{each['tokens']:,}",
        )
        for name, each in datasets.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<<>>", widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells)


def _dataset(summary: Summary) -> list[Row]:
    return [
        ("kind", kind_text(summary)),
        *_amounts(summary),
        *_measures(summary),
        (
            "files" if is_text(summary) else "chunks",
            f"{summary['chunks']:,} ({bytes_text(summary['bytes'])})",
        ),
        *([("packs", _packs_text(summary))] if summary["packs"] else []),
        *(("column", f"{name}: {kind}") for name, kind in summary["columns"].items()),
        *(("metadata", f"{name}: {kind}") for name, kind in summary["metadata"].items()),
        *_ledger(summary),
        *_funnel(summary),
        *([] if is_text(summary) else [("tokenizer", tokenizer_text(summary))]),
        *_making(summary),
        *_sources(summary),
        *problems(summary),
        *_litdata(summary),
    ]


def _amounts(summary: Summary) -> Iterator[Row]:
    dtype = f" ({summary['dtype']})" if "dtype" in summary else ""
    yield "documents", f"{summary['documents']:,}"
    if not is_text(summary):
        yield "tokens", f"{summary['tokens']:,}{dtype}"


def _measures(summary: Summary) -> Iterator[Row]:
    if "lengths" not in summary:  # Its chunks could not be read.
        return
    lengths = summary["lengths"]
    if (trained := _trained_in_all(summary)) is not None:
        share = share_text(trained, summary["tokens"])
        yield "trained", f"{_about(summary)}{trained:,} ({share} of tokens){_basis(summary)}"
    if lengths is None:
        yield "lengths", NOT_RECORDED
        return
    is_stored = any(each["basis"] == "stored" for each in lengths.values())
    for name, text in lengths_rows(lengths):
        yield name, f"{text}{_basis(summary)}" if is_stored else f"before the cut, {text}"


def _trained_in_all(summary: Summary) -> int | None:
    """Plain text is trained whole, which goes without saying."""
    return summary.get("trained_tokens") if STORED_KINDS[summary["kind"]].has_mask else None


def _about(summary: Summary) -> str:
    return "about " if summary["estimated"] else ""


def _basis(summary: Summary) -> str:
    sample = summary["estimated"]
    return (
        "; estimated from {chunks_read:,} of {chunks:,} chunks".format(**sample) if sample else ""
    )


def _ledger(summary: Summary) -> Iterator[Row]:
    yield "rows read", f"{summary['rows_read']:,}"
    if summary["rows_added"]:
        yield "rows added", f"{summary['rows_added']:,}"
    yield "dropped", by_reason(summary["dropped"]) or "none"
    if changes := own_changes(summary["changes"]):
        yield "changes", by_reason(changes)


def _funnel(summary: Summary) -> Iterator[Row]:
    for step in notable(summary["steps"]):
        yield "funnel", step_text(step, names_in(summary))
    if summary["unrecorded"]:
        yield "funnel", f"an earlier release dropped {by_reason(summary['unrecorded'])}"
    yield from (("test set", text) for text in matches_texts(summary["test_sets"]))


def _making(summary: Summary) -> Iterator[Row]:
    if made := summary["made"]:
        yield "seed", str(made["seed"])
    if steps := summary["steps"]:
        named = ((step["name"], settings_text(step["settings"])) for step in steps)
        yield "steps", " > ".join(f"{name} ({own})" if own else name for name, own in named)


def problems(summary: Summary) -> Iterator[Row]:
    damaged, bad_rows = summary["damaged_files"], summary["bad_rows"]
    for file in damaged[:_MOST_PROBLEMS_SHOWN]:
        kept = counted(file["rows_kept"], "row")
        yield "damaged", f"{file['path']}, after {kept}: {file['cause']}"
    for row in bad_rows[:_MOST_PROBLEMS_SHOWN]:
        yield "bad row", f"{row['path']}, row {row['row']}: {row['cause']}"
    if hidden := len(damaged[_MOST_PROBLEMS_SHOWN:]) + len(bad_rows[_MOST_PROBLEMS_SHOWN:]):
        yield "", f"--json lists {hidden:,} more"
    if (unlisted := summary["dropped"].get("bad_row", 0) - len(bad_rows)) > 0:
        yield "", f"{unlisted:,} further bad rows were counted, but their places were not kept"


def _litdata(summary: Summary) -> Iterator[Row]:
    if loss := summary["litdata"]:
        share = loss["tokens_left_out"] / (summary["tokens"] or 1)
        left_out = f"{counted(loss['tokens_left_out'], 'token')} ({share:.2%})"
        yield "litdata", f"would leave out {left_out} in blocks of {loss['block_size']:,}"


def is_text(summary: Summary) -> bool:
    return summary.get("kind") in FORMAT_NAMES


def kind_text(summary: Summary) -> str:
    if is_text(summary):
        return f"text in {FORMAT_NAMES[summary['kind']]}"
    return str(summary["kind"]).replace("_", " ")


def _packs_text(summary: Summary) -> str:
    return "{packs:,} of {pack_length:,} tokens, {pack_fill:.2%} full".format(**summary)


def tokenizer_text(summary: Summary) -> str:
    if (info := summary["tokenizer"]) is None:
        return "not recorded"
    roles = [
        f"{r.upper()} {info[f'{r}_id']}" for r in ("bos", "eos") if info[f"{r}_id"] is not None
    ]
    name = summary["made"] and tokenizer_name(summary["made"])
    parts = [counted(info["vocab_size"], "id"), *roles, f"vocabulary {info['vocabulary'][:12]}"]
    return ", ".join(parts) + (f", from {name}" if name else "")


def _sources(summary: Summary) -> Iterator[Row]:
    in_all = _trained_in_all(summary)
    for source in summary["sources"]:
        parts = [counted(source["documents"], "document")]
        parts += [] if is_text(summary) else [counted(source["tokens"], "token")]
        if in_all is not None and (own := source["trained_tokens"]) is not None:
            parts.append(f"{_about(summary)}{own:,} trained ({share_text(own, in_all)} of all)")
        elif in_all is not None:
            parts.append("none of them in the sample")
        yield f"source {source['source']}", f"{source['label']}: {', '.join(parts)}"
