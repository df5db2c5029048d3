"""Building from and to object stores."""

import gzip
import json
import os
import pickle

import pytest
import zstandard

from tests.support.datasets import SMALL_TOKENIZER, build, cli, contents, documents
from tests.support.hub import as_jsonl, as_parquet
from tests.support.proxy import Proxy, Reply
from tests.support.s3 import KEY, SECRET, s3  # noqa: F401
from tests.support.texts import sentences, stored
from tokenmill import TokenmillError
from tokenmill.storage import ranges

SETTINGS = {"chunk_tokens": 60_000}


def rows(count, seed):
    return [{"text": text} for text in sentences(count, seed, words=40)]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Inputs of every way of reading, and the dataset that they give."""
    folder = tmp_path_factory.mktemp("local")
    files = {
        "a large.jsonl": as_jsonl(rows(5500, 0)),
        "b.jsonl.zst": zstandard.compress(as_jsonl(rows(900, 1))),
        "c/d.parquet": as_parquet(rows(900, 2), row_group_size=200),
        "c/e.pkl": pickle.dumps(rows(5, 3)),
        "f.jsonl": b"",
    }
    for name, data in files.items():
        (folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "in" / name).write_bytes(data)
    build(folder / "out", folder / "in/**/*", **SETTINGS)
    return folder


def test_s3_to_s3_gives_the_local_bytes_under_faults(s3, local, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "_MOST_BYTES", 1 << 18)
    inputs = s3.upload(local / "in", "in")
    rules = [
        s3.inject(fault, method=method, times=2, after=after)
        for after, fault in enumerate([500, 429, "reset", 503])
        for method in ("GET", "PUT")
    ]
    rules.append(s3.inject("short", method="GET", path="/in/.", times=3))
    build(f"{s3.root}/out", f"{inputs}/**/*", storage=s3.options, workers=2, **SETTINGS)
    assert all(rule.hits for rule in rules)
    assert contents(s3.download("out", tmp_path)) == contents(local / "out")


@pytest.mark.slow
def test_settings_reach_every_worker_and_keys_reach_nothing(s3, local, tmp_path):
    sources = [{"path": s3.upload(local / "in", "in") + "/**/*"}]
    recipe = {
        "tokenizer": str(SMALL_TOKENIZER),
        "output": f"{s3.root}/out",
        "storage": {"s3": s3.options},
        "datasets": {".": {"sources": sources, **SETTINGS}},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    with Proxy(lambda request: Reply(400, {}, b"")) as elsewhere:
        # A client made without the recipe's endpoint would end up here.
        environment = os.environ | {"AWS_ENDPOINT_URL": elsewhere.url}
        result = cli("run", tmp_path / "recipe.yaml", "--workers", 2, env=environment)
        assert (result.returncode, elsewhere.requests) == (0, [])
        s3.requests.clear()
        assert "nothing to do" in cli("run", tmp_path / "recipe.yaml", env=environment).stderr
    assert s3.seen("PUT") == []
    assert contents(s3.download("out", tmp_path / "out")) == contents(local / "out")
    everything = result.stderr.encode() + b"".join(map(s3.get, s3.keys("out/")))
    assert KEY.encode() not in everything
    assert SECRET.encode() not in everything


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"), [(500, "Cannot write .*bin"), ("empty", "bin was written, but is now")]
)
def test_a_chunk_that_was_not_stored_means_no_index(s3, local, tmp_path, fault, message):
    rule = s3.inject(fault, method="PUT", path=r"\.bin$", after=3)
    with pytest.raises(TokenmillError, match=message):
        build(f"{s3.root}/out", local / "in/**/*", storage=s3.options, **SETTINGS)
    assert rule.hits > 1
    assert s3.get("out/index.json") is None
    s3.rules.clear()
    build(f"{s3.root}/out", local / "in/**/*", storage=s3.options, **SETTINGS)
    assert contents(s3.download("out", tmp_path)) == contents(local / "out")


@pytest.mark.slow
def test_a_job_needs_to_list_only_its_globs_prefix_and_its_output(s3, tmp_path):
    s3.listable = ("data/part-", "out/")
    for name in ("other.parquet", "part-0.parquet", "part-1.parquet"):
        s3.put(f"data/{name}", as_parquet([{"text": name}]))
    build(f"{s3.root}/out", f"{s3.root}/data/part-*.parquet", storage=s3.options)
    assert documents(s3.download("out", tmp_path)) == stored(["part-0.parquet", "part-1.parquet"])


def test_rejected_keys_fail_promptly_and_are_not_shown(s3, local):
    inputs = s3.upload(local / "in", "in")
    rule = s3.inject(403, method="GET", path="/in/.", after=3)
    with pytest.raises(TokenmillError, match="Check the credentials") as failure:
        build(f"{s3.root}/out", f"{inputs}/**/*", storage=s3.options, **SETTINGS)
    assert rule.hits <= 3
    assert KEY not in str(failure.value)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_server_that_reports_one_size_and_serves_another(tmp_path, honours_ranges):
    data = "".join(f"{text}\n" for text in sentences(1000)).encode()
    size = len(gzip.compress(data))

    def answer(request):
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        if honours_ranges or last == 0:
            return Reply(
                206, {"Content-Range": f"bytes {first}-{last}/{size}"}, data[first : last + 1]
            )
        return Reply(200, {}, data)

    with Proxy(answer) as server, pytest.raises(TokenmillError, match="alters it on the way"):
        build(tmp_path / "out", {"path": f"{server.url}/in.txt", "text_by": "line"})


def test_a_signed_url_leaves_no_trace(tmp_path):
    def answer(request):
        is_signed = request.target.endswith("?signature=secret")
        return Reply(200 if is_signed else 403, {}, as_jsonl([{"text": "a"}]))

    with Proxy(answer) as server:
        build(tmp_path / "out", f"{server.url}/in.jsonl?signature=secret")
        with pytest.raises(TokenmillError, match="cannot be written"):
            build(f"{server.url}/out", f"{server.url}/in.jsonl?signature=secret")
    assert documents(tmp_path / "out") == stored("a")
    assert not any(
        b"secret" in p.read_bytes() for p in (tmp_path / "out").rglob("*") if p.is_file()
    )
