"""What the readers of web archives and `extract_html` share. It imports neither library."""

from importlib.util import find_spec

from tokenmill.errors import UsageError

# The reader puts this on every batch of pages, and `extract_html` takes it off again.
RAW_HTML_NOTICE = (
    "The pages of a WARC file are HTML, and no extract_html step takes their text. Unless a "
    "function of yours does that, their tags and scripts are stored too. Add clean: [extract_html] "
    "to the source in a recipe, or read the crawl's WET files."
)


def check_crawl_extra(feature: str) -> None:
    if not (find_spec("fastwarc") and find_spec("resiliparse")):
        raise UsageError(f"{feature} needs the crawl extra: pip install 'tokenmill[crawl]'")
