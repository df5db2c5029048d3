"""Short samples of dropped text that are safe to store beside a dataset."""

import re

SAMPLE_CHARACTERS = 200
_LOOKED_AT = 2 * SAMPLE_CHARACTERS
# These match more than addresses on purpose: a sample loses little by a false match.
_EMAIL = re.compile(r"[\w.!#$%&'*+/=?^`{|}~-]*@[\w\[][\w.:\[\]-]*")
_IP = re.compile(
    r"(?=[0-9a-f:]*(?:::[0-9a-f:]*\d|\d[0-9a-f:]*::|(?::[0-9a-f]+){7}|::f))[0-9a-f:]+(?:\.\d+)*"
    r"|\d+(?:\.\d+){3,}",
    re.IGNORECASE,
)
_LAST_WORD = re.compile(r"[!-~]*\Z")


def sample_of(text: str) -> str:
    """Give the start of a text, without anything that looks like an email or IP address.

    A rule may drop a row before the step that would have masked it, so this always masks.
    """
    start = text[:_LOOKED_AT]
    if len(text) > _LOOKED_AT:  # The cut may have left half of an address, which nothing matches.
        start = _LAST_WORD.sub("", start, count=1) or "<a long word>"
    start = _IP.sub("<address>", _EMAIL.sub("<address>", start))
    is_cut = len(text) > _LOOKED_AT or len(start) > SAMPLE_CHARACTERS
    return start[:SAMPLE_CHARACTERS] + "…" * is_cut
