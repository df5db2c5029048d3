"""The parts of the page that describe one dataset, with its splits."""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from tokenmill.inspection.charts import bar, colour, histogram, key, share, table
from tokenmill.inspection.display import MOST_TOKENS, SHOWN_RUNS, cells_text, decoded_runs
from tokenmill.inspection.documents import Documents, Piece
from tokenmill.inspection.families import Family, Summary
from tokenmill.inspection.funnel_text import notable
from tokenmill.inspection.lengths import (
    NOT_RECORDED,
    cut_text,
    lengths_before_cut,
    side_name,
    was_cut,
)
from tokenmill.inspection.markup import Content, Html, tag
from tokenmill.inspection.measures import trained_tokens
from tokenmill.inspection.report import problems
from tokenmill.inspection.survey import Survey, quantile
from tokenmill.inspection.text import first_rows, parted
from tokenmill.shards.funnel import own_changes
from tokenmill.shards.ledger import Ledger
from tokenmill.shards.provenance import origin_text
from tokenmill.wording import counted

_MOST_SOURCES = 40
_SHOWN_CHARACTERS = 600  # of each run of trained or untrained tokens
_FILLS = (0, 50, 90, 99, 100)  # percent


def card(title: str, *content: Content, wide: bool = False) -> Html:
    return tag("section", tag("h3", title), content, class_="card wide" if wide else "card")


def note(*content: Content) -> Html:
    return tag("p", content, class_="note")


def sources_card(family: Family) -> Content:
    members = family.members
    sources = list(zip(*(member.summary["sources"] for member in members), strict=True))
    if not sources:
        return card("Sources", note("litdata records no sources, and no ledger."), wide=True)
    unit = "tokens" if family.ledger.tokens else "documents"
    sizes = [sum(split[unit] for split in splits) for splits in sources]
    largest = _largest(sizes)
    rows = [_source_row(sources[at], unit, max(sizes), sum(sizes)) for at in largest]
    if len(sources) > 1:
        totals = (tag("strong", f"{member.summary[unit]:,}") for member in members)
        rows.append([tag("strong", "All"), "", *totals, "", ""])
    is_split, hidden = len(members) > 1, len(sources) - len(largest)
    names = [key(each.name, n) for n, each in enumerate(members)] if is_split else [unit.title()]
    return card(
        f"{unit.title()} by source{' and split' if is_split else ''}",
        table(["Source", "", *names, "Share", "Rows kept"], rows, "sources"),
        note(f"{counted(hidden, 'smaller source')} not shown. --json lists all.") if hidden else "",
        wide=True,
    )


def _source_row(splits: Sequence[Summary], unit: str, largest: int, in_all: int) -> list[Content]:
    first, amounts = splits[0], [split[unit] for split in splits]
    kept = sum(split["documents"] for split in splits)
    return [
        _source_label(first),
        bar(((amount, colour(n)) for n, amount in enumerate(amounts)), largest),
        *(f"{amount:,}" for amount in amounts),
        share(sum(amounts), in_all),
        share(kept, first["rows_read"] + first["rows_added"]),
    ]


def trained_card(family: Family, found: Survey) -> Content:
    if not found.tokens:
        return ""
    summaries = [member.summary for member in family.members]
    in_all, trained = trained_tokens(summaries, found)
    sources = list(zip(*(summary["sources"] for summary in summaries), strict=True))
    sizes = [sum(split["tokens"] for split in splits) for splits in sources]
    rows: list[list[Content]] = []
    for at in _largest(sizes):
        source = sources[at][0]
        if (own := trained.get(source["source"])) is None:
            rows.append([_source_label(source), "", "not in the sample", "", ""])
            continue
        parts = bar([(own, colour(0)), (sizes[at] - own, "plain")], max(sizes))
        amount = f"{'' if found.is_exact else '~'}{own:,}"
        shares = share(own, in_all or 0), share(own, sizes[at])
        rows.append([_source_label(source), parts, amount, *shares])
    head = ["Source", "", "Trained", "Share", "Of its tokens"]
    total = f"{in_all or 0:,} of {counted(family.ledger.tokens, 'token')} are trained."
    listed = table(head, rows, "sources")
    return card("Trained tokens by source", listed, note(total, _basis(found)), wide=True)


def _largest(sizes: Sequence[int]) -> list[int]:
    """Choose the sources that are shown, in the recipe's order."""
    return sorted(sorted(range(len(sizes)), key=lambda at: -sizes[at])[:_MOST_SOURCES])


def _source_label(source: Summary) -> Content:
    return [tag("b", str(source["source"])), tag("bdi", source["label"])]


def ledger_card(family: Family) -> Content:
    if family.members[0].shards.index.tokenmill is None or notable(
        family.members[0].summary["steps"]
    ):
        return ""
    ledger = family.ledger
    full = ledger.rows_read + ledger.rows_added
    lines = [
        ("Rows read", ledger.rows_read, "plain"),
        *([("Rows added", ledger.rows_added, "plain")] if ledger.rows_added else []),
        *((f"Dropped: {why}", count, "dropped") for why, count in ledger.dropped.items()),
        ("Documents", ledger.documents, colour(0)),
    ]
    rows = [
        [name, bar([(count, kind)], full), f"{count:,}", share(count, full)]
        for name, count, kind in lines
    ]
    return card("Ledger", table([], rows, "bars"), changes_note(ledger))


def changes_note(ledger: Ledger) -> Content:
    changes = [f"{n:,} {what.replace('_', ' ')}" for what, n in own_changes(ledger.changes).items()]
    return note(f"Changes: {', '.join(changes)}.") if changes else ""


def problems_card(family: Family) -> Content:
    rows = [[kind, tag("bdi", text)] for kind, text in problems(family.members[0].summary)]
    return card("Skipped input", table([], rows, "problems"), wide=True) if rows else ""


def lengths_card(family: Family, found: Survey) -> Content:
    if not any(found.lengths):
        return ""
    shares = {"Median": 0.5, "99th percentile": 0.99}
    shares |= {"shortest": 0, "longest": 1} if found.is_exact else {}
    figures = ", ".join(f"{name} {quantile(found.lengths, at):,}" for name, at in shares.items())
    return card(
        f"Document lengths{' after the cut' if was_cut(family.ledger) else ''}, in tokens",
        tag("p", key("share of documents", 0), key("share of tokens", 1), class_="keys"),
        histogram(found.lengths),
        note(f"{figures}.", _basis(found)),
    )


def percentiles_card(family: Family, found: Survey) -> Content:
    title = "Lengths before any cut, in tokens"
    figures = lengths_before_cut([member.shards for member in family.members], found)
    if not figures:
        return card(title, note(NOT_RECORDED), wide=True) if figures is None else ""
    first = next(iter(figures.values()))
    head = ["", *(f"{percent}% up to" for percent in first["percentiles"]), "Longest", ""]
    rows = [
        [
            side_name(limit, len(figures)).capitalize(),
            *(f"{n:,}" if n else "" for n in (*own["percentiles"].values(), own["longest"])),
            cut_text(own),
        ]
        for limit, own in figures.items()
    ]
    is_recorded = first["basis"] == "recorded"
    basis = "The job measured every example." if is_recorded else _basis(found).strip()
    return card(title, table(head, rows, "percentiles"), note(basis) if basis else "", wide=True)


def packs_card(family: Family, found: Survey) -> Content:
    length = family.members[0].summary["pack_length"]
    if not length:
        return ""
    bins = {"Full": found.pack_lengths.get(length, 0)} | {
        f"{low} to {high}%": sum(
            weight for n, weight in found.pack_lengths.items() if low <= 100 * n / length < high
        )
        for low, high in reversed(list(pairwise(_FILLS)))
    }
    everything, about = sum(bins.values()), "" if found.is_exact else "~"
    rows = [
        [name, bar([(n, colour(0))], everything), f"{about}{n:,.0f}", share(n, everything)]
        for name, n in bins.items()
    ]
    packs = sum(member.summary["packs"] for member in family.members)
    summary = (
        f"{counted(packs, 'pack')} of {length:,} tokens, with "
        f"{family.ledger.documents / packs:,.1f} documents each on average."
    )
    return card("Pack fill", table([], rows, "bars"), note(summary, _basis(found)))


def _basis(found: Survey) -> str:
    if found.is_exact:
        return ""
    return f" Estimated from {found.chunks_read:,} of {counted(found.chunks, 'chunk')}."


def samples_card(family: Family, splits: Sequence[Documents], found: Survey, count: int) -> Content:
    shown, has_masks = [], False
    for split, document in found.samples(count):
        piece = splits[split].piece(document, MOST_TOKENS)
        name = f"{family.members[split].name}, " if len(splits) > 1 else ""
        shown.append(_sample(name, piece, splits[split]))
        has_masks |= piece.mask is not None
    if not shown:
        return ""
    marks = note("Tokens that are trained on are marked ", tag("mark", "like this"), ".")
    return card(
        "Samples", marks if has_masks else "", tag("div", shown, class_="samples"), wide=True
    )


def text_samples_card(family: Family, count: int) -> Content:
    rows = map(parted, first_rows(family.members[0].shards, count))
    shown = [
        tag(
            "figure",
            tag("figcaption", tag("strong", f"document {number}")),
            tag("pre", tag("span", _shortened(example))),
            (note(tag("bdi", cell)) for cell in cells_text(cells)),
        )
        for number, (example, cells) in enumerate(rows)
    ]
    return card("First rows", tag("div", shown, class_="samples"), wide=True) if shown else ""


def _sample(split: str, piece: Piece, documents: Documents) -> Html:
    is_whole = len(piece.ids) == piece.length
    trained = f", {sum(piece.mask):,} trained" if piece.mask and is_whole else ""
    about = f"{split}document {piece.document}: {counted(piece.length, 'token')}{trained}"
    return tag(
        "figure",
        tag(
            "figcaption",
            tag("strong", about),
            tag("bdi", origin_text(piece.origin)),
        ),
        tag("pre", tag("span", _runs(piece, documents))) if piece.ids else "",
        (note(tag("bdi", cell)) for cell in cells_text(piece.columns | piece.metadata)),
    )


def _runs(piece: Piece, documents: Documents) -> Iterator[Content]:
    runs = list(islice(decoded_runs(piece.ids, piece.mask, documents.decode), SHOWN_RUNS + 1))
    for text, is_trained in runs[:SHOWN_RUNS]:
        yield tag("mark", _shortened(text)) if is_trained else _shortened(text)
    if len(runs) > SHOWN_RUNS or len(piece.ids) < piece.length:
        yield tag("span", "the rest is not shown", class_="gap")


def _shortened(text: str) -> Content:
    head, tail = _SHOWN_CHARACTERS * 2 // 3, _SHOWN_CHARACTERS // 4
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    gap = tag("span", f"{len(text) - head - tail:,} more characters", class_="gap")
    return [text[:head], gap, text[-tail:]]
