"""A derived dataset holds what the raw files would give, and leads back to them."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.corpus.support import tiny  # noqa: F401
from tests.derived.support import derive, everything, rows_of, web, web_rows
from tests.golden.make import DOCUMENTS, FOLDER
from tests.support.datasets import (
    SMALL_TOKENIZER,
    build,
    build_from_ids,
    contents,
    documents,
    ledger,
    write_jsonl,
)
from tests.support.texts import stored
from tokenmill import TokenLoader, TokenmillError, open_dataset, trace
from tokenmill.shards.dataset import Shards
from tokenmill.storage import open_folder

SHORT_CHAT = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
ASKED = [{"role": "user", "content": "{q}"}]
KINDS = {
    "text": {},
    "completion": {"prompt": "{q}", "completion": "{text}"},
    "pair": {"encoder_text": "{q}", "decoder_text": "{text}"},
    "encoder": {"encoder_text": "{text}"},
    "preference": {"prompt": "{q}", "chosen": " {text}", "rejected": " not {q}"},
    "chat": {"messages": [*ASKED, {"role": "assistant", "content": "{text}"}]},
    "prompt": {"prompt": "{text}", "train_on": "none"},
}
ROWS = st.fixed_dictionaries(
    {
        "text": st.sampled_from(["a", "b c", "the mill " * 9, "é€", "x" * 30]),
        "q": st.sampled_from(["Why?", "And so on and so on?"]),
        "score": st.none() | st.integers(0, 3),
        "lang": st.sampled_from(["en", "de", None]),
        "is_new": st.sampled_from([True, False, None]),
        "tags": st.none() | st.lists(st.sampled_from(["u", "v"]), min_size=1, max_size=2),
    }
)
CONDITIONS = [{"score?": {"min": 2}}, {"lang?": {"not": "en"}}, {"is_new?": [True, None]}]
SELECTIONS = st.fixed_dictionaries(
    {},
    optional={
        "where": st.sampled_from(CONDITIONS),
        "sample": st.just(0.7),
        "repeat": st.sampled_from([2, 1.5]),
        "max_tokens": st.integers(40, 200),
        "limit": st.integers(5, 20),
    },
)
LIMITS = st.sampled_from([{}, {"max_length": 24}, {"max_length": 24, "overlong": "drop"}])


def result_of(make):
    try:
        return everything(make())
    except TokenmillError as error:
        if "gave no documents" not in str(error):
            raise
        return []


def check_against_raw_files(kind, sources, own, limits, keep, chunk_tokens):
    with tempfile.TemporaryDirectory() as scratch:
        folder, raw, derived = Path(scratch), [], []
        stores = {"metadata": ["score?", "lang?", "is_new?"], "keep": keep}
        if kind == "chat":
            (template := folder / "chat.jinja").write_text(SHORT_CHAT)
            stores["chat_template"] = template
        for number, (rows, selection) in enumerate(sources):
            source = {"path": write_jsonl(folder / f"{number}.jsonl", rows), **KINDS[kind]}
            parent = build(folder / str(number), source, chunk_tokens=chunk_tokens, **stores)
            raw.append(source | selection)
            derived.append({"from": parent} | selection)
        expected = result_of(lambda: build(folder / "raw", *raw, **stores, **own, **limits))
        found = result_of(lambda: derive(folder / "derived", *derived, **own, **limits))
    in_order = (lambda rows: sorted(rows, key=repr)) if own["shuffle"] else list
    assert in_order(found) == in_order(expected)


CASES = {
    "kind": st.sampled_from(sorted(KINDS)),
    "sources": st.lists(
        st.tuples(st.lists(ROWS, min_size=4, max_size=14), SELECTIONS), min_size=1, max_size=2
    ),
    "own": st.fixed_dictionaries({"dedup": st.booleans(), "shuffle": st.booleans()}),
    "limits": LIMITS,
    "keep": st.sampled_from([[], ["tags?"]]),
    "chunk_tokens": st.sampled_from([40, 5000]),
}


@pytest.mark.slow
@pytest.mark.usefixtures("tiny")
@settings(max_examples=20, phases=[Phase.generate])  # Shrinking would take minutes.
@given(case=st.fixed_dictionaries(CASES))
def test_it_holds_what_the_raw_files_give(case):
    check_against_raw_files(**case)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_selected_deduplicated_and_limited_as_from_raw_files(kind):
    rows = [
        {"text": "x" * (1 + n % 8 * 4), "q": "Why?", "score": n % 4, "lang": "en", "tags": ["u"]}
        for n in range(12)
    ]
    sources = [(rows, {"where": CONDITIONS[0]})]
    check_against_raw_files(
        kind, sources, {"dedup": True, "shuffle": False}, {"max_length": 24}, ["tags"], 5000
    )


def test_selecting_gives_these_tokens_and_accounts_for_the_rest(tmp_path):
    parent = web(tmp_path)
    (tmp_path / "web.jsonl").unlink()
    small = derive(tmp_path / "small", {"from": parent, "where": {"score": {"min": 4}}})
    assert documents(small) == stored([row["text"] for row in web_rows(30)[4::5]])
    assert (ledger(small)["rows_read"], ledger(small)["dropped"]) == (30, {"not_selected": 24})
    assert open_dataset(small).metadata(1) == {"lang": "en", "score": 4}
    assert [p.read_bytes() for p in small.glob("tokenizer-*")] == [
        p.read_bytes() for p in parent.glob("tokenizer-*")
    ]


def test_where_reads_kept_columns_and_keep_narrows_them(tmp_path):
    parent = web(tmp_path, metadata=["score"], keep=["lang", "text"])
    source = {"from": parent, "where": {"lang": "de", "score": 1}}
    small = derive(tmp_path / "small", source, keep=["lang", "score"])
    assert [(row, kept) for _, row, _, _, kept, _ in everything(small)] == [
        (row, {"lang": "de", "score": 1}) for row in (2, 17)
    ]


def test_kept_columns_alone_are_selected_and_deduplicated(tmp_path):
    rows = [{"a": n % 3, "b": [[0.5, None], []]} for n in range(9)]
    source = {"path": write_jsonl(tmp_path / "in.jsonl", rows), "text": False}
    parent = build(tmp_path / "parent", source, keep=["a", "b"], tokenizer=None)
    child = derive(tmp_path / "child", {"from": parent, "where": {"a": [1, 2]}}, dedup=True)
    assert everything(child) == everything(parent)[1:3]


@pytest.mark.parametrize(
    "name",
    ["v1/narrow", "v1/wide", "v1/packs", "v1/pairs", "v2-kinds/preferences", "v2-kinds/prompts"],
)
def test_released_datasets_are_sources(tmp_path, name):
    (index, *_) = sorted((FOLDER.parent / name).rglob("index.json"))
    parent = index.parent
    child = derive(tmp_path / "child", parent)
    assert everything(child) == everything(parent)
    theirs, ours = (Shards(open_folder(each)).index.content.identity for each in (parent, child))
    assert ours == theirs | {"pack_length": None, "framing": {}}


def test_a_merge_takes_the_wider_type(tmp_path):
    merged = derive(tmp_path / "merged", FOLDER / "narrow", FOLDER / "wide")
    assert documents(merged) == DOCUMENTS["narrow"] + DOCUMENTS["wide"]
    with pytest.raises(TokenmillError, match=r"document 0 .*70000 is outside what uint16 holds"):
        derive(tmp_path / "narrowed", FOLDER / "wide", dtype="uint16")


def test_repacking_splits_plain_text_and_drops_long_examples_as_raw_files_would(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "x" * n, "q": "Why"} for n in range(1, 30)])
    sources = [{"path": path}, {"path": path, **KINDS["completion"]}]
    parent = build(tmp_path / "parent", *sources, pack={"length": 64}, shuffle=True)
    expected = build(tmp_path / "raw", *sources, pack={"length": 16}, overlong="split_or_drop")
    found = derive(tmp_path / "child", parent, pack={"length": 16}, overlong="split_or_drop")
    assert sorted(everything(found)) == sorted(everything(expected))
    assert ledger(found)["dropped"] == ledger(expected)["dropped"] != {}
    assert next(iter(TokenLoader(found, batch_size=2)))["input_ids"].shape == (2, 16)


def test_eos_is_added_only_where_it_is_missing(tmp_path):
    parent = build_from_ids(tmp_path / "parent", [[5, 0], [6, 7]], tokenizer=SMALL_TOKENIZER)
    assert documents(derive(tmp_path / "same", parent)) == [[5, 0], [6, 7]]
    assert documents(derive(tmp_path / "ended", parent, eos=True)) == [[5, 0], [6, 7, 0]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_raw_sources_mix_with_derived_ones(tmp_path, shuffle):
    parent = web(tmp_path, count=3)
    more = write_jsonl(tmp_path / "more.jsonl", [{"text": "More.", "url": "u"}])
    sources = [{"path": more}, {"from": parent}]
    keys = {"tokenizer": SMALL_TOKENIZER, "metadata": ["url"], "shuffle": shuffle}
    mixed = derive(tmp_path / "mixed", *sources, **keys)
    described = {"url": "u", "lang": None, "score": None}
    (ids,) = stored(["More."])
    expected = [("more.jsonl", 1, ids, [True] * len(ids), {}, described)]
    expected += [(*most, metadata | {"url": None}) for *most, metadata in everything(parent)]
    assert sorted(everything(mixed)) == expected
    assert sorted(everything(derive(tmp_path / "again", mixed))) == expected


def test_names_and_raw_rows_survive_two_derivations_without_their_parents(tmp_path):
    wiki, books = web(tmp_path, "wiki", 10), web(tmp_path, "books", 10, seed=1)
    first = derive(tmp_path / "first", wiki, {"from": books, "name": "long"}, shuffle=True)
    source = {"from": first, "from_sources": "books", "where": {"score": 3}}
    second = derive(tmp_path / "second", source)
    by_outer_name = derive(tmp_path / "outer", source | {"from_sources": ["long"]})
    for gone in (wiki, books, first):
        shutil.rmtree(gone)
    assert everything(by_outer_name) == everything(second)
    assert sorted(each[:3] for each in everything(second)) == [
        ("books.jsonl", row, *stored([web_rows(10, 1)[row - 1]["text"]])) for row in (4, 9)
    ]
    assert open_dataset(second).origin(0)["name"] == "long > books"
    (span,) = trace(second, document=0)
    assert (span["file"], span["row"]) == ("books.jsonl", rows_of(second)[0])
    with pytest.raises(TokenmillError, match=r"no source named 'wiki'.* are 'books', 'long'"):
        derive(tmp_path / "third", {"from": second, "from_sources": "wiki"})


def test_a_sample_of_a_sample_draws_anew(tmp_path):
    half = derive(tmp_path / "half", {"from": web(tmp_path, count=400), "sample": 0.5})
    quarter = derive(tmp_path / "quarter", {"from": half, "sample": 0.5})
    assert 0.4 < len(open_dataset(quarter)) / len(open_dataset(half)) < 0.6


def test_splits_keep_equal_documents_together_and_a_second_split_draws_anew(tmp_path):
    shares = {"train": 0.5, "val": 0.5}
    parent = web(tmp_path, count=200)
    wide = web(tmp_path, "wide", count=200, dtype="int32", eos=False)
    first = derive(tmp_path / "first", parent, wide, split_into=shares)
    train, val = rows_of(first / "train"), rows_of(first / "val")
    assert sorted(train + val) == sorted([*range(1, 201)] * 2)
    assert not set(train) & set(val)
    second = derive(tmp_path / "second", first / "train", split_into=shares)
    assert 0.35 < len(rows_of(second / "val")) / len(train) < 0.65


def test_a_source_draws_anew_after_a_split_that_it_shared_with_others(tmp_path):
    shares = {"train": 0.5, "val": 0.5}
    once = web(tmp_path, "once", count=10, split_into=shares) / "train"
    both = derive(tmp_path / "both", once, web(tmp_path, count=200, seed=1), split_into=shares)
    source = {"from": both / "train", "from_sources": "web"}
    last = derive(tmp_path / "last", source, split_into=shares)
    assert 35 < ledger(last / "val")["documents"] < 65


def test_a_budget_follows_rows_that_moved_between_files_and_left_the_chunks_alone(tmp_path):
    source, rows = {"from": tmp_path / "web", "max_tokens": 100}, web_rows(20)
    for cut in (5, 15):
        write_jsonl(tmp_path / "in/a.jsonl", rows[:cut])
        write_jsonl(tmp_path / "in/b.jsonl", rows[cut:])
        build(tmp_path / "web", tmp_path / "in")
        found = derive(tmp_path / "child", source)
    assert contents(found) == contents(derive(tmp_path / "fresh", source))


def test_dedup_sees_through_the_type_and_the_eos(tmp_path):
    parent, other = web(tmp_path), web(tmp_path, "other", count=32, dtype="int32", eos=False)
    merged = derive(tmp_path / "merged", parent, other, dedup=True)
    assert (rows_of(merged), ledger(merged)["dropped"]) == ([*range(1, 33)], {"duplicate": 30})


@pytest.mark.usefixtures("tiny")
def test_the_bytes_depend_neither_on_workers_nor_on_where_the_parent_lies(tmp_path):
    parent = web(tmp_path, chunk_tokens=200)
    moved = shutil.copytree(parent, tmp_path / "elsewhere/moved")
    source = {"where": {"lang": ["en", "de"]}}
    first = derive(tmp_path / "first", {"from": parent} | source, chunk_tokens=100)
    second = derive(tmp_path / "second", {"from": moved} | source, chunk_tokens=100, workers=3)
    assert contents(first) == contents(second)


def test_a_parent_that_grew_is_appended_and_one_that_lost_a_file_is_refused(tmp_path):
    def parent(**more):
        return build(tmp_path / "web", tmp_path / "in", chunk_tokens=50, metadata=["score"], **more)

    write_jsonl(tmp_path / "in/b.jsonl", web_rows(8))
    child = derive(tmp_path / "child", source := {"from": parent(), "where": {"score": [1, 2]}})
    for seed, name in enumerate("ca", 1):
        write_jsonl(tmp_path / f"in/{name}.jsonl", web_rows(8, seed))
        parent()
        assert contents(derive(child, source)) == contents(derive(tmp_path / name, source))
    assert [each[:2] for each in everything(child)] == [
        (f"{name}.jsonl", row) for name in "abc" for row in (2, 3, 7, 8)
    ]
    with pytest.raises(TokenmillError, match="this has changed since: the rules of source 1"):
        derive(child, source | {"where": {"score": 1}})
    (tmp_path / "in/b.jsonl").unlink()
    parent(overwrite=True)
    with pytest.raises(TokenmillError, match=r"no longer among the inputs: 'b\.jsonl"):
        derive(child, source)


@pytest.mark.slow
def test_metadata_reaches_a_huggingface_dataset(tmp_path):
    rows = [{"text": "a", "score": 1, "url": None}, {"text": "b", "score": None, "url": "u"}]
    path = write_jsonl(tmp_path / "in.jsonl", rows)
    dataset = open_dataset(build(tmp_path / "out", path, metadata=["score", "url"]))
    expected = [{"score": 1, "url": None}, {"score": None, "url": "u"}]
    assert [dataset.metadata(0), dataset.metadata(-1)] == expected
    assert list(dataset.to_huggingface(tmp_path / "cache")["metadata"]) == expected


@pytest.mark.slow
def test_litdatas_datasets_are_sources(tmp_path):
    from litdata import TokensLoader
    from litdata.streaming import Cache

    def written(name, lists):
        (tmp_path / name).mkdir()
        cache = Cache(str(tmp_path / name), chunk_size=6, item_loader=TokensLoader())
        for number, ids in enumerate(lists):
            cache[number] = np.array(ids, np.int64)
        cache.done()
        cache.merge()
        return tmp_path / name

    lists = [[n + 1] * 3 for n in range(4)]
    old = written("old", lists)
    child = derive(tmp_path / "child", old, old, dedup=True, tokenizer=SMALL_TOKENIZER, eos=True)
    assert documents(child) == [[*ids, 0] for ids in lists]
    assert everything(child)[3][:2] == ("chunk-0-1.bin", 2)
    with pytest.raises(TokenmillError, match="old records no tokenizer"):
        derive(tmp_path / "merged", child, old)
    with pytest.raises(TokenmillError, match="the id 400 is outside the tokenizer's 0 to 399"):
        derive(tmp_path / "wrong", written("other", [[1, 400]]), tokenizer=SMALL_TOKENIZER)
    with pytest.raises(TokenmillError, match=r"document 1 .*it holds -100"):
        derive(tmp_path / "wrong", written("labels", [[1], [-100]]))
