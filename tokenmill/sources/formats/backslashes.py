"""CSV as Spark writes it, where a backslash escapes a quote or another backslash."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence

from tokenmill.sources.segment import Reading

DOUBT = (
    "its backslashes seem to be escapes, as in Spark's CSV. If they are, set backslash_escapes to "
    "true (--backslash-escapes on the command line), and if they are ordinary text, to false"
)
_NAMED_BY_SPARK = re.compile(r"part-\d{5}-[0-9a-f-]{36}[^/]*\Z")
_IN_QUOTES = re.compile(r'(\\["\\])|\\')


def seem_left(text: str, lines: Sequence[str], reading: Reading) -> bool:
    """Whether what looks like an escape, in the cells that these lines gave, seems to be one."""
    if _NAMED_BY_SPARK.search(reading.file.name):
        return True
    # A writer that doubles its quotes has no need of escapes.
    is_doubled = any('\\""' in line for line in lines)
    return not is_doubled and 0 < text.count('\\"') == text.count('"')


def unescaped(lines: Sequence[str], delimiter: str) -> list[str]:
    """Give the cells that one row's lines hold if their backslashes are escapes."""
    return next(csv.reader(for_python(lines, delimiter), delimiter=delimiter, escapechar="\\"))


def for_python(lines: Iterable[str], delimiter: str) -> Iterator[str]:
    """Double each backslash that stands for itself, since Python's reader would drop it.

    Spark leaves the backslashes of a cell without quotes as they are.
    """
    start = rf"(?:\A|(?<={re.escape(delimiter)})) *"
    cell = re.compile(rf'({start}"(?:[^"\\]++|\\.?|"")*+)("?)|\\(?!")', re.DOTALL)
    is_open = False

    def escaped(match: re.Match[str]) -> str:
        nonlocal is_open
        if match[1] is None:
            return "\\\\"
        is_open = not match[2]
        return _IN_QUOTES.sub(lambda found: found[1] or "\\\\", match[1]) + match[2]

    for line in lines:
        # A line inside a cell is matched as if the cell's opening quote stood before it.
        yield cell.sub(escaped, f'"{line}')[1:] if is_open else cell.sub(escaped, line)
