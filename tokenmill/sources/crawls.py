"""What the users of fastwarc and resiliparse share. It imports neither library."""

from collections.abc import Iterable
from importlib.util import find_spec

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.installing import missing_extra
from tokenmill.sources.file_formats import FormatName, format_of_name

# The reader puts this on every batch of pages, and `extract_html` takes it off again. Without that
# step, a recipe gets so far only if the user's own code sees the pages.
RAW_HTML_NOTICE = (
    "The pages of a WARC file are HTML. No extract_html step takes their text, so they are stored "
    "as your own code leaves them."
)


def refuse_raw_pages(paths: Iterable[str], stated: FormatName | None) -> None:
    """Check the files of a source that uses the column `text`, and has nothing to extract it."""
    for path in (path for path in paths if (stated or format_of_name(path)) == "warc"):
        raise UsageError(
            f"The pages in {path} are HTML, with their tags and scripts. To store their text, add "
            "clean: [extract_html] to the source in a recipe, or read the crawl's WET files. To "
            "store the HTML itself, write text: \"{html}\" (--text '{html}' on the command line)."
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
