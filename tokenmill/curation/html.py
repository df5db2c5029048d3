"""The cleaning step that turns HTML into the text that a reader sees."""

import re
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.batch import Batch, drop_by_rule, with_counted_notice
from tokenmill.cells import TEXT
from tokenmill.curation.html_limits import is_costly_to_parse, most_depth
from tokenmill.curation.step import CleaningStep
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.settings import Location, Text
from tokenmill.sources.crawls import RAW_HTML_NOTICE, check_crawl_extra
from tokenmill.storage import Options

_REASONS = ("extract_html.no_text", "extract_html.too_complex")
_NO_TEXT, _TOO_COMPLEX = 1, 2
_TAG = re.compile(r"<(?:/[a-zA-Z]|!|[a-zA-Z]+\d?(?:\s*/?>|\s+[\w-]+=))")
_PLAIN_NOTICE = (
    "extract_html was given text without tags, and joined its lines as a browser would. If this "
    "source is plain text already, list the step only under the sources that are HTML."
)


class ExtractHtml(CleaningStep, frozen=True):
    """Replace HTML with its text. By default that is the main content, without menus or footers."""

    main_content: bool = True
    alt_texts: bool = False
    links: bool = False
    list_bullets: bool = True
    comments: bool = True
    skip_elements: list[Text] = []

    def loaded(self, folder: Location, storage: Options = None) -> "_Extractor":
        check_crawl_extra("extract_html")
        from resiliparse.parse.html import CSSParserException, HTMLTree

        for selector in self.skip_elements:
            try:
                _has_element(HTMLTree.parse(""), selector)
            except CSSParserException:
                raise UsageError(
                    f"extract_html: {selector!r} in skip_elements is not a CSS selector, such as "
                    "table or .sidebar."
                ) from None
        return _Extractor(msgspec.structs.asdict(self), version("resiliparse"))


@dataclass(frozen=True)
class _Extractor:
    options: dict[str, Any]
    library: str  # Its releases differ in what they take for the main content.

    @property
    def identity(self) -> object:
        return self.options | {"resiliparse": self.library}

    def apply(self, batch: Batch) -> Batch:
        if (installed := version("resiliparse")) != self.library:
            raise TokenmillError(
                f"The job was planned with resiliparse {self.library}, but a worker has "
                f"{installed}, which may give other text. Install the same release on both."
            )
        notices = {k: file for k, file in batch.origin.notices.items() if k != RAW_HTML_NOTICE}
        batch = replace(batch, origin=replace(batch.origin, notices=notices))
        if not len(batch):
            return batch
        texts, codes, plain = [], np.zeros(len(batch), np.uint8), []
        for row, cell in enumerate(batch.rows["text"]):
            html = cell.as_py() or ""
            text = self._text_of(html)
            if text is None or len(text) > batch.origin.max_document_bytes:
                codes[row] = _TOO_COMPLEX
            elif not text or text.isspace():
                codes[row] = _NO_TEXT
            else:
                texts.append(text)
                plain += [row] if not _TAG.search(html) and "\n" in html.strip() else []
        batch = with_counted_notice(batch, _PLAIN_NOTICE, plain) if plain else batch
        return drop_by_rule(batch, codes, _REASONS).with_column("text", pa.array(texts, TEXT))

    def _text_of(self, html: str) -> str | None:
        """Return None for a page that would take too much time or memory."""
        from resiliparse.extract.html2text import extract_plain_text
        from resiliparse.parse.html import HTMLTree

        tags = html.count("<")
        if is_costly_to_parse(html, tags):
            return None
        tree = HTMLTree.parse(html)
        depth = most_depth(html, tags)
        if tags > depth and _has_element(tree, "*" + ">*" * depth):
            return None
        return extract_plain_text(tree, **self.options)


def _has_element(tree: Any, selector: str) -> bool:
    return tree.document.query_selector(selector) is not None
