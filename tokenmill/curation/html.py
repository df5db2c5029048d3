"""The cleaning step that turns HTML into the text that a reader sees."""

import re
from dataclasses import dataclass, replace
from html import unescape
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.batch import Batch, drop_by_rule
from tokenmill.cells import TEXT
from tokenmill.curation.html_limits import is_costly_to_parse, most_depth
from tokenmill.curation.step import CleaningStep
from tokenmill.settings import Location
from tokenmill.sources.crawls import (
    RAW_HTML_NOTICE,
    check_crawl_extra,
    check_resiliparse_release,
    resiliparse_release,
)
from tokenmill.storage import Options

_REASONS = ("extract_html.no_text", "extract_html.too_complex")
_NO_TEXT, _TOO_COMPLEX = 1, 2
_MOST_GROWN = 10 << 20  # The indentation of lists can make a text far longer than its page.
_TAG = re.compile(r"<(?:/[a-zA-Z]|!|[a-zA-Z]+\d?(?:\s*/?>|\s+[\w-]+=))")
_ENTITY = re.compile(r"&#?\w+;")


class ExtractHtml(CleaningStep, frozen=True):
    """Replace HTML with its text. By default that is the main content, without menus or footers."""

    edits_text = True
    main_content: bool = True

    def loaded(self, folder: Location, storage: Options = None) -> "_Extractor":
        check_crawl_extra("extract_html")
        return _Extractor(self.main_content, resiliparse_release())


@dataclass(frozen=True)
class _Extractor:
    main_content: bool
    release: str  # of resiliparse

    @property
    def identity(self) -> object:
        return {"main_content": self.main_content, "resiliparse": self.release}

    def apply(self, batch: Batch) -> Batch:
        check_resiliparse_release(self.release)
        notices = {k: file for k, file in batch.origin.notices.items() if k != RAW_HTML_NOTICE}
        batch = replace(batch, origin=replace(batch.origin, notices=notices))
        if not len(batch):
            return batch
        texts, codes = [], np.zeros(len(batch), np.uint8)
        for row, cell in enumerate(batch.rows["text"]):
            text = self._text_of(cell.as_py() or "")
            if text is None:
                codes[row] = _TOO_COMPLEX
            elif not text or text.isspace():
                codes[row] = _NO_TEXT
            else:
                texts.append(text)
        return drop_by_rule(batch, codes, _REASONS).with_column("text", pa.array(texts, TEXT))

    def _text_of(self, html: str) -> str | None:
        """Return None for a page that would take too much time or memory."""
        from resiliparse.extract.html2text import extract_plain_text
        from resiliparse.parse.html import HTMLTree

        if not _TAG.search(html) and "\n" in html.strip():  # A browser would join these lines.
            return _ENTITY.sub(lambda entity: unescape(entity[0]), html)
        tags = html.count("<")
        if is_costly_to_parse(html, tags):
            return None
        tree: Any = HTMLTree.parse(html)
        depth = most_depth(html, tags)
        if tags > depth and tree.document.query_selector("*" + ">*" * depth) is not None:
            return None
        text = extract_plain_text(tree, main_content=self.main_content, alt_texts=False)
        return text if len(text) <= max(len(html), _MOST_GROWN) else None
