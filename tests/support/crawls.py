"""Web archives, written byte by byte so that a test can hold any fault."""

import gzip

DATE = "2026-01-02T03:04:05Z"


def record(kind, block, url="https://example.org/", fields=()):
    lines = ["WARC/1.0", f"WARC-Type: {kind}", f"WARC-Date: {DATE}", f"WARC-Target-URI: {url}"]
    lines += [*fields, f"Content-Length: {len(block)}", "", ""]
    return "\r\n".join(lines).encode() + block + b"\r\n\r\n"


def reply(body, *fields, status="200 OK", kind="text/html"):
    lines = [f"HTTP/1.1 {status}", *([f"Content-Type: {kind}"] if kind else []), *fields, "", ""]
    return "\r\n".join(lines).encode() + body


def response(body, *fields, url="https://example.org/", **options):
    return record("response", reply(body, *fields, **options), url)


def page_of(text):
    menu = '<nav><a href="/">Home</a> <a href="/about">About</a></nav>'
    return f"<!DOCTYPE html><html><body>{menu}<article><p>{text}</p></article></body></html>"


def crawl_records(texts):
    """As Common Crawl has them: a request, a response and metadata for each page."""
    records = [record("warcinfo", b"isPartOf: a test\r\n")]
    for number, text in enumerate(texts):
        url = f"https://example.org/{number}"
        records.append(record("request", b"GET / HTTP/1.1\r\n\r\n", url))
        records.append(response(page_of(text).encode(), url=url))
        records.append(record("metadata", b"fetchTimeMs: 5\r\n\r\n", url))
    return records


def write_crawl(path, records):
    """If the name ends in .gz, each record is a gzip member of its own."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(map(gzip.compress, records) if path.suffix == ".gz" else records))
    return path
