"""Take addresses out of the bits of dropped rows that are stored beside a dataset."""

import re

SAMPLE_CHARACTERS = 200
_LOOKED_AT = 2 * SAMPLE_CHARACTERS
# These match more than addresses on purpose: a sample loses little by a false match.
_PART = r"[^\s<>(),;:\"@]"
_EMAIL = re.compile(rf"(?<!{_PART}){_PART}*@{_PART}+")
_IP = re.compile(
    r"(?<![0-9a-f:])(?=[0-9a-f:]*(?:::[0-9a-f]*\d|\d[a-f]*::|(?::[0-9a-f]+){6}|::ffff:))"
    r"[0-9a-f:]+(?:\.\d+)*|(?<!\d)\d+(?:\.\d+){3,}",
    re.IGNORECASE,
)
_LAST_WORD = re.compile(r"[!-~]*\Z")


def without_addresses(text: str) -> str:
    """Replace anything that looks like an email or IP address.

    A row may be dropped before the step that would have masked it, so this is always done.
    """
    return _IP.sub("<address>", _EMAIL.sub("<address>", text) if "@" in text else text)


def sample_of(text: str) -> str:
    """Give the start of a text, without its addresses."""
    start = text[:_LOOKED_AT]
    if len(text) > _LOOKED_AT:  # The cut may have left half of an address, which nothing matches.
        start = _LAST_WORD.sub("", start, count=1) or "<a long word>"
    start = without_addresses(start)
    is_cut = len(text) > _LOOKED_AT or len(start) > SAMPLE_CHARACTERS
    return start[:SAMPLE_CHARACTERS] + "…" * is_cut
