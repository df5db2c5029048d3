"""The errors that users see."""


class TokenmillError(Exception):
    """A failure whose message gives the place, the cause and the remedy."""


class UsageError(TokenmillError, ValueError):
    """A wrong argument or recipe, found before any work starts."""
