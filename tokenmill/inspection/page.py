"""`tokenmill inspect --html`: one page that needs no network and no scripts."""

import base64
import hashlib
import os
from collections.abc import Iterable, Sequence

from tokenmill.errors import UsageError
from tokenmill.inspection import cards, funnel_cards
from tokenmill.inspection.charts import bar, colour, share, share_text, table
from tokenmill.inspection.documents import Documents
from tokenmill.inspection.dropped_card import dropped_card
from tokenmill.inspection.families import Family
from tokenmill.inspection.markup import Content, Html, tag
from tokenmill.inspection.report import is_text, kind_text, tokenizer_text
from tokenmill.inspection.spread_cards import spread_cards
from tokenmill.inspection.style import STYLE
from tokenmill.inspection.survey import chunks_for_each, survey
from tokenmill.storage import Folder, open_folder
from tokenmill.wording import bytes_text, count_text, counted, printable

# Later versions must keep this, since it is how a page is known to be ours to replace.
_OPENING = '<!doctype html>\n<html lang="en"><head><meta name="generator" content="tokenmill">'
_MOST_DATASETS = 32  # in detail


def page_file(location: str) -> Folder:
    """Give the file to write the page to. Raise if it exists and is not one of our pages."""
    file = open_folder(location)
    place, path = file.place, file.path
    place.check_writable(path)
    exists = os.path.lexists(path) if place.is_local else place.info(path)
    if exists and not (
        place.info(path) and place.read(path, 0, len(_OPENING)) == _OPENING.encode()
    ):
        raise UsageError(
            f"{file} exists, and is not a page that tokenmill wrote. Name a new file for --html."
        )
    return Folder(place, os.path.realpath(path)) if place.is_local else file


def write_page(
    file: Folder, folder: Folder, families: Sequence[Family], samples: int, dropped: bool = False
) -> None:
    # Only the last name, since pages get passed around.
    title = folder.path.rpartition("/")[2]
    file.place.write(file.path, [_page(title, families, samples, dropped).encode()])


def _page(title: str, families: Sequence[Family], samples: int, dropped: bool) -> str:
    detailed = families[:_MOST_DATASETS]
    chunks = chunks_for_each(sum(len(family.members) for family in detailed))
    if len(families) == 1:
        name = "/".join(filter(None, [title, families[0].path]))
        body: Content = _dataset(tag("h1", tag("bdi", name)), families[0], chunks, samples, dropped)
    else:
        body = [tag("header", tag("h1", tag("bdi", title))), _overview(families)] + [
            _dataset(
                tag("h2", tag("bdi", each.path or title), id=f"d{at}"),
                each,
                chunks,
                samples,
                dropped,
            )
            for at, each in enumerate(detailed)
        ]
    digest = base64.b64encode(hashlib.sha256(STYLE.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    return (
        f'{_OPENING}\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{tag('title', printable(title), ' - tokenmill')}\n<style>{STYLE}</style></head>\n"
        f"<body>{tag('main', body)}</body></html>\n"
    )


def _overview(families: Sequence[Family]) -> Html:
    tokens = [family.ledger.tokens for family in families]
    rows: list[list[Content]] = []
    for at, family in enumerate(families):
        name = tag("bdi", family.path or ".")
        parts = ((member.shards.tokens, colour(n)) for n, member in enumerate(family.members))
        rows.append(
            [
                tag("a", name, href=f"#d{at}") if at < _MOST_DATASETS else name,
                bar(parts, max(tokens)),
                f"{family.ledger.documents:,}",
                *(
                    ("text", "")
                    if family.members[0].shards.is_text
                    else (f"{tokens[at]:,}", share(tokens[at], sum(tokens)))
                ),
            ]
        )
    listed = table(["Dataset", "", "Documents", "Tokens", "Share"], rows, "sources")
    more = cards.note(f"Only the first {_MOST_DATASETS} are shown in detail.")
    return cards.card("Datasets", listed, more if len(families) > _MOST_DATASETS else "")


def _dataset(heading: Html, family: Family, chunks: int, samples: int, dropped: bool) -> Html:
    holds_text = family.members[0].shards.is_text
    splits = [] if holds_text else [Documents(member.shards) for member in family.members]
    found = survey(splits, chunks, samples)
    side_by_side = [
        cards.ledger_card(family),
        cards.packs_card(family, found),
        funnel_cards.matches_card(family),
    ]
    return tag(
        "article",
        tag("header", heading, cards.note(_description(family))),
        tag("dl", _figures(family)),
        tag(
            "div",
            cards.sources_card(family),
            cards.trained_card(family, found),
            funnel_cards.funnel_card(family),
            dropped_card(family, samples) if dropped else "",
            spread_cards([member.shards for member in family.members], chunks),
            tag("div", side_by_side, class_="stack") if any(side_by_side) else "",
            cards.lengths_card(family, found),
            cards.percentiles_card(family, found),
            cards.problems_card(family),
            cards.text_samples_card(family, samples)
            if holds_text
            else cards.samples_card(family, splits, found, samples),
            funnel_cards.making_card(family),
            class_="cards",
        ),
    )


def _description(family: Family) -> str:
    summary = family.members[0].summary
    kind = kind_text(summary)
    parts = [
        kind[0].upper() + kind[1:],
        *([] if is_text(summary) else [summary["dtype"], f"tokenizer: {tokenizer_text(summary)}"]),
        *([f"seed {summary['made']['seed']}"] if summary["made"] else []),
        *(f"column {name}: {kind}" for name, kind in summary["columns"].items()),
        *(f"metadata {name}: {kind}" for name, kind in summary["metadata"].items()),
    ]
    return " · ".join(parts)


def _figures(family: Family) -> Iterable[Html]:
    ledger, first = family.ledger, family.members[0].summary
    chunks, size, packs = (
        sum(member.summary[name] for member in family.members)
        for name in ("chunks", "bytes", "packs")
    )
    figures = {} if is_text(first) else {"tokens": count_text(ledger.tokens)}
    figures["documents"] = count_text(ledger.documents)
    if first["format_version"]:
        figures["of rows kept"] = share_text(ledger.documents, ledger.rows_read + ledger.rows_added)
    if packs:
        figures["pack fill"] = share_text(ledger.tokens, packs * first["pack_length"])
    figures[f"in {counted(chunks, 'file' if is_text(first) else 'chunk')}"] = bytes_text(size)
    return (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items())
