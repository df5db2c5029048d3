"""From what a web server sent to the page's HTML, as a browser would read it."""

import codecs
import io
import re
import zlib
from contextlib import suppress
from typing import NamedTuple

from fastwarc.stream_io import BrotliReader, ChunkedReader
from fastwarc.warc import HeaderMap
from resiliparse.parse.encoding import detect_encoding, map_encoding_to_html5

from tokenmill.sources.compression import DamagedFileError, decompressed_pieces, is_compressed
from tokenmill.sources.formats.impostors import is_markup
from tokenmill.sources.formats.records import Dropped
from tokenmill.sources.rules import ReadRules

TOO_LARGE = Dropped("warc.too_large")
_NOT_HTML = Dropped("warc.not_html")
_UNDECODABLE = Dropped("warc.undecodable")
_HTML_TYPE = re.compile(r"(?i)\s*(text/html|application/xhtml\+xml)\b")
_CHARSET = re.compile(r"""(?i)charset\s*=\s*["']?([\w.:-]+)""", re.ASCII)
# Early replies such as `100 Continue` come before the real one. Some servers end lines without CR.
_HEAD = re.compile(rb"(?:HTTP/\S+ +1\d\d.*?\n\r?\n)*+(HTTP/\S+ +(\d{3}).*?)\r?\n\r?\n", re.DOTALL)
_FIELD = re.compile(r"^([\w-]+):[ \t]*(.*?)\r?$", re.MULTILINE)
_CHUNK_SIZE = re.compile(rb"[0-9a-fA-F]+[ \t]*(;[^\r\n]*)?\r?\n")
_WHOLE_PAGE_STATUSES = (b"200", b"203")
_MOST_HEAD_BYTES = 1 << 20
_START = 1024
# Browsers read these labels as the wider encodings that pages really use.
_WIDER = {
    "big5": "big5hkscs",
    "euc_kr": "cp949",
    "gbk": "gb18030",
    "iso8859-11": "cp874",
    "shift_jis": "cp932",
}


class Page(NamedTuple):
    text: str
    replaced: int  # how many characters stand for bytes that were not valid
    is_cut: bool = False

    def exceeds(self, most_bytes: int) -> bool:
        return 4 * len(self.text) > most_bytes and len(self.text.encode()) > most_bytes


def response_page(block: bytes, record: HeaderMap, rules: ReadRules) -> Page | Dropped:
    if not (head := _HEAD.match(block, 0, _MOST_HEAD_BYTES)):
        return _UNDECODABLE if block.startswith(b"HTTP/") else _NOT_HTML  # as DNS records are
    if head[2] not in _WHOLE_PAGE_STATUSES:
        return Dropped("warc.http_status")
    fields = {name.lower(): value for name, value in _FIELD.findall(head[1].decode("latin-1"))}
    stated_type, body = fields.get("content-type", ""), block[head.end() :]
    if not _may_be_html(stated_type, record):
        return _NOT_HTML
    if len(body) > rules.max_document_bytes:
        return TOO_LARGE
    is_chunked = "chunked" in fields.get("transfer-encoding", "").lower()
    length = fields.get("content-length", "").strip()
    is_cut = not is_chunked and length.isdecimal() and len(body) < float(length)
    try:
        # Crawlers often store a body decoded and leave these fields in place, so the body decides.
        if is_chunked and _CHUNK_SIZE.match(body):
            body = ChunkedReader(io.BytesIO(body)).read()
        body = _decompressed(body, fields.get("content-encoding", ""), rules.max_document_bytes)
    except (OSError, zlib.error, DamagedFileError):
        return _UNDECODABLE
    page = _html_page(body, stated_type, rules)
    return page._replace(is_cut=is_cut) if isinstance(page, Page) else page


def resource_page(block: bytes, record: HeaderMap, rules: ReadRules) -> Page | Dropped:
    """A resource is a file that was stored without HTTP's headers."""
    stated_type = record.get("Content-Type") or ""
    return _html_page(block, stated_type, rules) if _may_be_html(stated_type, record) else _NOT_HTML


def text_of(body: bytes, encoding: str) -> Page:
    with suppress(UnicodeDecodeError):
        return Page(body.decode(encoding).removeprefix("\ufeff"), 0)
    text = body.decode(encoding, "replace")
    return Page(text.removeprefix("\ufeff"), len(text) - len(body.decode(encoding, "ignore")))


def _may_be_html(stated_type: str, record: HeaderMap) -> bool:
    identified = record.get("WARC-Identified-Payload-Type") or ""  # Common Crawl's own finding
    return not stated_type or any(map(_HTML_TYPE.match, (stated_type, identified)))


def _html_page(body: bytes, stated_type: str, rules: ReadRules) -> Page | Dropped:
    if len(body) > rules.max_document_bytes:
        return TOO_LARGE
    if body.startswith(b"%PDF-") or not (stated_type or is_markup(body[:_START])):
        return _NOT_HTML
    page = text_of(body, _encoding_of(body, rules.encoding, stated_type))
    return _NOT_HTML if "\0" in page.text[:_START] else page


def _decompressed(body: bytes, coding: str, most: int) -> bytes:
    """Give at least one byte more than `most`, if there are more, but never very many."""
    stream, coding = io.BytesIO(body), coding.strip().lower()
    if is_compressed(stream):
        pieces = decompressed_pieces(stream, "", most + 1)
        plain = next(pieces, b"")
        return plain if len(plain) > most else plain + b"".join(pieces)  # The end shows any damage.
    if not coding or body[:_START].removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<"):
        return body
    if coding == "br":
        return BrotliReader(stream).read(most + 1)
    if coding == "deflate":  # Servers send it with zlib's header or without.
        has_header = int.from_bytes(body[:2]) % 31 == 0 and body[:1] == b"\x78"
        inflater = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
        plain = inflater.decompress(body, most + 1)
        if len(plain) <= most and not inflater.eof:
            raise zlib.error("the data is cut off")
        return plain
    return body


def _encoding_of(body: bytes, chosen: str | None, stated_type: str) -> str:
    """Text that is valid UTF-8 is hardly ever anything else, whatever its page claims."""
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if body.startswith(codecs.BOM_UTF8) or (not body.isascii() and _is_utf8(body)):
        return "utf-8"
    if chosen:
        return chosen
    label = _CHARSET.search(stated_type)
    name = label and map_encoding_to_html5(label[1], fallback_utf8=False)
    name = name or detect_encoding(body, from_html_meta=True) or "utf-8"
    if name.startswith("utf-16") and b"\0" not in body[:_START]:
        return "utf-8"
    return _WIDER.get(name, name)


def _is_utf8(body: bytes) -> bool:
    """A page that the crawler cut off may end inside a character."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(body).isascii()
    except UnicodeDecodeError:
        return False
