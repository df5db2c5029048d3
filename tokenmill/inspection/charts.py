"""Tables with bars, and histograms. Sizes are in percent, so that they fit any width."""

from collections.abc import Iterable, Sequence

from tokenmill.inspection.markup import Content, Html, tag
from tokenmill.inspection.survey import Weights

COLOURS = 6
_THINNEST = 0.6  # percent: what is there stays visible


def table(head: Sequence[Content], rows: Iterable[Sequence[Content]], kind: str) -> Html:
    header = (
        tag("thead", tag("tr", (tag("th", name, scope="col") for name in head))) if head else ""
    )
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", header, tag("tbody", body), class_=kind), class_="scroll")


def bar(parts: Iterable[tuple[float, str]], full: float) -> Html:
    """Draw amounts end to end. Each comes with the CSS class that colours it."""
    shapes, left = [], 0.0
    for amount, colour in parts:
        if amount:
            width = max(100 * amount / max(full, amount), _THINNEST)
            start = min(left, 100 - width)
            shapes.append(
                tag("rect", x=f"{start:.2f}%", width=f"{width:.2f}%", height="100%", class_=colour)
            )
            left += width
    return tag("svg", shapes, class_="bar", aria_hidden="true")


def colour(number: int) -> str:
    return f"c{number % COLOURS}"


def key(name: str, number: int) -> Html:
    return tag("span", tag("i", class_=colour(number)), tag("bdi", name), class_="key")


def share(part: float, whole: float) -> Html:
    return tag("small", share_text(part, whole))


def share_text(part: float, whole: float) -> str:
    """Give a percentage that is never 0% for something, or 100% for less than all."""
    fraction = part / whole if whole else 0
    if 0 < fraction < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= fraction < 1 - 1e-9 else f"{fraction:.1%}"


def doublings(lengths: Weights) -> dict[int, float]:
    """Add up the weights in bins that start at powers of two. No bin in between is left out."""
    used = [max(length, 1).bit_length() - 1 for length in lengths]
    bins = {2**power: 0.0 for power in range(min(used), max(used) + 1)}
    for power, weight in zip(used, lengths.values(), strict=True):
        bins[2**power] += weight
    return bins


def histogram(lengths: Weights) -> Html:
    """Draw documents beside tokens, since a few long documents often hold most of the tokens."""
    series = {
        "documents": doublings(lengths),
        "tokens": doublings({length: length * weight for length, weight in lengths.items()}),
    }
    shares = {
        name: {start: weight / sum(bins.values()) for start, weight in bins.items()}
        for name, bins in series.items()
    }
    tallest = max(fraction for bins in shares.values() for fraction in bins.values())
    starts = list(series["documents"])
    shapes = [*_grid(tallest), *_ticks(starts)]
    for number, (name, bins) in enumerate(shares.items()):
        for at, (start, fraction) in enumerate(bins.items()):
            title = f"{start:,} to {2 * start - 1:,} tokens: {share_text(fraction, 1)} of {name}"
            left = _left(at + 0.08 + 0.42 * number, len(starts))
            width = _left(0.42, len(starts)) - _left(0, len(starts))
            shapes.append(_column(left, width, fraction / tallest, title, number))
    return tag("svg", shapes, class_="histogram", role="img", aria_label="Document lengths")


_LEFT, _RIGHT, _TOP, _BASE = 9, 96, 6, 86  # the plot's edges, in percent


def _left(bins: float, count: int) -> float:
    return _LEFT + (_RIGHT - _LEFT) * bins / count


def _column(left: float, width: float, height: float, title: str, number: int) -> Html:
    height = height and max((_BASE - _TOP) * height, _THINNEST)
    place = {"x": left, "y": _BASE - height, "width": width, "height": height}
    sizes = {name: f"{value:.2f}%" for name, value in place.items()}
    return tag("rect", tag("title", title), class_=colour(number), **sizes)


def _grid(tallest: float) -> Iterable[Html]:
    step = next(step for step in (2, 5, 10, 25) if 100 * tallest < 5 * step)
    for percent in range(0, int(100 * tallest) + 1, step):
        y = f"{_BASE - (_BASE - _TOP) * percent / (100 * tallest):.2f}%"
        yield tag("line", x1=f"{_LEFT}%", x2=f"{_RIGHT}%", y1=y, y2=y)
        yield tag("text", f"{percent}%", x=f"{_LEFT - 1}%", y=y, dy=4, text_anchor="end")


def _ticks(starts: list[int]) -> Iterable[Html]:
    edges = [*starts, 2 * starts[-1]]
    for at in range(0, len(edges), -(-len(edges) // 10)):
        thousands = (edges[at].bit_length() - 1) // 10
        label = f"{edges[at] >> 10 * thousands}{['', 'K', 'M', 'G'][thousands]}"
        yield tag("text", label, x=f"{_left(at, len(starts)):.2f}%", y="97%", text_anchor="middle")
