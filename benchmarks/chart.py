"""A bar chart as SVG, readable on a light or a dark page."""

from html import escape

_WIDTH, _LABELS, _BARS, _ROW = 720, 250, 380, 26


def bar_chart(title, values, is_ours):
    scale, height = _BARS / max(values.values()), _ROW * (len(values) + 2)
    parts = [f'<text x="12" y="{_ROW}" font-weight="bold">{escape(title)}</text>']
    for number, (name, value) in enumerate(sorted(values.items(), key=lambda item: -item[1]), 2):
        y, width, colour = _ROW * number, value * scale, "#2f6fdd" if is_ours(name) else "#a0a8b4"
        parts += [
            f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LABELS}" y="{y - 14}" width="{width:.1f}" height="18" fill="{colour}"/>',
            f'<text x="{_LABELS + width + 6:.1f}" y="{y}">{value:.0f}</text>',
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#1c2330">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
