"""What the users of fastwarc and resiliparse share. It imports neither library."""

from importlib.util import find_spec

from tokenmill.errors import TokenmillError
from tokenmill.installing import missing_extra

# The reader puts this on every batch of pages, and `extract_html` takes it off again.
RAW_HTML_NOTICE = (
    "The pages of a WARC file are HTML, and no extract_html step takes their text. Unless a "
    "function of yours does that, their tags and scripts are stored too. Add clean: [extract_html] "
    "to the source in a recipe, or read the crawl's WET files."
)


def check_crawl_extra(feature: str) -> None:
    if not (find_spec("fastwarc") and find_spec("resiliparse")):
        raise missing_extra(feature, "crawl")


def resiliparse_release() -> str:
    """Its releases differ in the text and the languages that they find, so jobs record theirs."""
    from importlib import metadata

    return metadata.version("resiliparse")


def check_resiliparse_release(planned: str) -> None:
    if (installed := resiliparse_release()) != planned:
        raise TokenmillError(
            f"The job was planned with resiliparse {planned}, but a worker has {installed}, which "
            "may give other results. Install the same release on both."
        )
