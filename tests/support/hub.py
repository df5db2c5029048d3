"""A stand-in for the Hugging Face hub's datasets, with the replies that its clients expect."""

import hashlib
import io
import json
import re
import uuid
from collections import Counter
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.proxy import Proxy, Reply

PAGE = 5
SECONDS_LEFT = 280  # of the five minutes over which requests are counted


class _Signed(NamedTuple):
    data: bytes
    only_range: str | None  # a URL that was asked for with a range serves no other


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_parquet(rows, **options):
    parquet.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO(), **options)
    return sink.getvalue()


def card(settings=None, /, **configs):
    """A README whose configs map splits to patterns, and all have the builder's `settings`."""
    listed = [
        {"config_name": name, "data_files": [{"split": s, "path": p} for s, p in splits.items()]}
        | (settings or {})
        for name, splits in configs.items()
    ]
    return f"---\nconfigs: {json.dumps(listed)}\n---\n".encode()


class Hub(Proxy):
    """It counts requests against `quotas`, and redirects to signed URLs on another host, `cdn`.

    A repository with a token is gated. `new_window` renews the quotas, and `expire` ends the
    signatures given so far. `renamed` maps old names of repositories to new ones.
    """

    def __init__(self):
        super().__init__(self._answer)
        self.commits, self.revisions, self.tokens, self.renamed = {}, {}, {}, {}
        self.options = {"hf": {"endpoint_url": self.url}}
        self.quotas, self.used = {"api": 500, "resolvers": 3000}, Counter()
        self.cdn, self._signed = Proxy(self._download), {}

    def __enter__(self):
        self.cdn.__enter__()
        return super().__enter__()

    def __exit__(self, *_):
        self.cdn.__exit__()
        super().__exit__()

    def publish(self, repo, files, revision="main", token=None):
        commit = hashlib.sha1(repr((repo, revision, sorted(files.items()))).encode()).hexdigest()
        self.commits[commit], self.tokens[repo] = files, token
        self.revisions[repo, revision] = self.revisions[repo, commit] = commit
        return commit

    def new_window(self):
        self.used.clear()

    def expire(self):
        self._signed.clear()

    def _download(self, request):
        signed = self._signed.get(urlsplit(request.target).query)
        asked = request.headers.get("range")
        if "authorization" in request.headers:
            return Reply(400, {}, b"Only one way to authorize is allowed")
        if signed is None or signed.only_range not in (None, asked):
            return Reply(403, {}, b"")
        return _ranged(signed.data, asked)

    def _answer(self, request):
        kind = "resolvers" if "/resolve" in request.path else "api"
        with self.lock:
            self.used[kind] += 1
            left = self.quotas[kind] - self.used[kind]
        reply = self._route(request) if left >= 0 else Reply(429, {}, b"")
        limit = {"RateLimit": f'"{kind}";r={max(left, 0)};t={SECONDS_LEFT}'}
        return reply._replace(headers=reply.headers | limit)

    def _route(self, request):
        url = urlsplit(request.target)
        if kept := re.fullmatch(r"/api/resolve-cache/(\w+)/(.+)", request.path):
            return _ranged(self.commits[kept[1]][kept[2]], request.headers.get("range"))
        route = re.fullmatch(
            r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", url.path
        )
        repo, action, revision, path = (unquote(part or "") for part in route.groups())
        login = request.headers.get("authorization")
        if repo in self.renamed:
            return Reply(307, {"Location": request.target.replace(repo, self.renamed[repo])}, b"")
        if repo not in self.tokens:
            return _error(404 if login else 401, "RepoNotFound")
        is_open = action in ("", "revision", "tree") or path == "README.md"
        if self.tokens[repo] and not is_open and login != f"Bearer {self.tokens[repo]}":
            return _error(403 if login else 401, "GatedRepo")
        if (commit := self.revisions.get((repo, revision or "main"))) is None:
            return _error(404, "RevisionNotFound")
        files = self.commits[commit]
        if action == "resolve":
            return self._resolve(request, commit, path)
        if action == "paths-info":
            return _json(
                [_entry(files, p) for p in parse_qs(request.body.decode())["paths"] if p in files]
            )
        if action == "tree":
            return self._tree(files, path, url)
        return _json({"id": repo, "sha": commit})

    def _resolve(self, request, commit, path):
        if path not in self.commits[commit]:
            return _error(404, "EntryNotFound")
        if path.endswith((".md", ".yaml")):  # kept in git, and so served by the hub itself
            return Reply(307, {"Location": f"/api/resolve-cache/{commit}/{quote(path)}"}, b"")
        signature = f"signature={uuid.uuid4().hex}"
        self._signed[signature] = _Signed(self.commits[commit][path], request.headers.get("range"))
        return Reply(302, {"Location": f"{self.cdn.url}/{commit}/{quote(path)}?{signature}"}, b"")

    def _tree(self, files, folder, url):
        query, prefix = parse_qs(url.query), f"{folder}/".lstrip("/")
        inside = sorted(name.removeprefix(prefix) for name in files if name.startswith(prefix))
        if not inside:
            return _error(404, "EntryNotFound")
        folders = {prefix + name.partition("/")[0] for name in inside if "/" in name}
        entries = [{"type": "directory", "path": name, "oid": "0"} for name in sorted(folders)]
        recursive = query["recursive"][0].lower() == "true"
        entries += [_entry(files, prefix + name) for name in inside if recursive or "/" not in name]
        start = int(query.get("cursor", [0])[0])
        link = f'<{self.url}{url.path}?recursive={recursive}&cursor={start + PAGE}>; rel="next"'
        return _json(
            entries[start : start + PAGE], {"Link": link} if start + PAGE < len(entries) else {}
        )


def _entry(files, name):
    oid = hashlib.sha1(files[name]).hexdigest()
    return {"type": "file", "path": name, "size": len(files[name]), "oid": oid}


def _json(value, headers=None):
    return Reply(
        200, {"Content-Type": "application/json", **(headers or {})}, json.dumps(value).encode()
    )


def _error(status, code):
    return Reply(status, {"X-Error-Code": code}, b"")


def _ranged(data, header):
    if not header:
        return Reply(200, {}, data)
    first, last = header.removeprefix("bytes=").split("-")
    piece = data[int(first) : int(last) + 1 if last else None]
    span = f"bytes {first}-{int(first) + len(piece) - 1}/{len(data)}"
    return Reply(206, {"Content-Range": span}, piece) if piece else Reply(416, {}, b"")


@pytest.fixture
def hub(monkeypatch):
    from tokenmill.storage import remote

    monkeypatch.setattr(remote, "_PAUSES", (0,) * len(remote._PAUSES))
    with Hub() as server:
        yield server
