"""A stand-in for the Hugging Face hub's datasets, with the replies that its clients expect."""

import hashlib
import io
import json
import re
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.proxy import Proxy, Reply

PAGE = 5


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_parquet(rows, **options):
    parquet.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO(), **options)
    return sink.getvalue()


def card(**configs):
    """A README whose configs map splits to patterns."""
    listed = [
        {"config_name": name, "data_files": [{"split": s, "path": p} for s, p in splits.items()]}
        for name, splits in configs.items()
    ]
    return f"---\nconfigs: {json.dumps(listed)}\n---\n".encode()


class Hub(Proxy):
    def __init__(self):
        super().__init__(self._answer)
        self.commits, self.revisions, self.tokens = {}, {}, {}
        self.options = {"hf": {"endpoint_url": self.url}}

    def publish(self, repo, files, revision="main", token=None):
        commit = hashlib.sha1(repr((repo, revision, sorted(files.items()))).encode()).hexdigest()
        self.commits[commit], self.tokens[repo] = files, token
        self.revisions[repo, revision] = self.revisions[repo, commit] = commit
        return commit

    def _answer(self, request):
        url = urlsplit(request.target)
        if stored := re.fullmatch(r"/cdn/(\w+)/(.+)", url.path):
            return _ranged(
                self.commits[stored[1]][unquote(stored[2])], request.headers.get("range")
            )
        route = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", url.path
        )
        repo, action, revision, path = (unquote(part or "") for part in route.groups())
        if repo not in self.tokens:
            return _error(401, "RepoNotFound")  # the hub does not say whether it is private
        if (
            self.tokens[repo]
            and request.headers.get("authorization") != f"Bearer {self.tokens[repo]}"
        ):
            return _error(401, "GatedRepo")
        if (commit := self.revisions.get((repo, revision or "main"))) is None:
            return _error(404, "RevisionNotFound")
        files = self.commits[commit]
        if action == "resolve":
            location = {"Location": f"{self.url}/cdn/{commit}/{quote(path)}"}
            return Reply(302, location, b"") if path in files else _error(404, "EntryNotFound")
        if action == "paths-info":
            return _json(
                [_entry(files, p) for p in parse_qs(request.body.decode())["paths"] if p in files]
            )
        if action == "tree":
            return self._tree(files, path, url)
        return _json({"id": repo, "sha": commit})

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
