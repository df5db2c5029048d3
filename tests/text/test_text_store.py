"""`store: parquet` and `jsonl`: what is stored, and what other readers make of it."""

import json

import pyarrow.parquet as pq
import pytest

from tests.support.datasets import notices, write_jsonl
from tests.text.support import both_formats, build_text, data_files, loaded, rows_in, texts_in
from tokenmill import TokenmillError

BUILDERS = {"parquet": "parquet", "jsonl": "json"}
AWKWARD = ["plain", 'a "quote"\nand\ta line\u2028break', "\x00 é 中 🙂", " spaces ", "null", "12"]
USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
OTHER = {"role": "assistant", "content": "Go away"}


@both_formats
def test_datasets_reads_one_schema_over_all_files(tmp_path, store):
    first = [{"text": text, "n": n, "tags": [], "id": 2**60 + n} for n, text in enumerate(AWKWARD)]
    second = [{"text": "later", "n": 0.5, "tags": ["x", None], "lang": "en"}]
    sources = [write_jsonl(tmp_path / f"{n}.jsonl", rows) for n, rows in enumerate([first, second])]
    keep = ["n", "tags", "lang?", "id?", "never?"]
    output = build_text(tmp_path / "out", *sources, store=store, keep=keep, chunk_tokens=16)
    expected = [{"lang": None, "id": None, "never": None} | row for row in first + second]
    assert len(data_files(output)) > 2
    assert rows_in(output) == loaded(tmp_path, output)["train"] == expected
    assert {type(row["n"]) for row in rows_in(output)} == {float}
    if store == "parquet":
        assert len({pq.read_schema(path) for path in data_files(output)}) == 1
        assert loaded(tmp_path, "parquet", data_dir=output) == {"train": expected}
    else:
        (notice,) = notices(output)
        assert "'lang', 'tags'" in notice
        assert "load_dataset(folder)" in notice


@both_formats
def test_datasets_finds_the_splits_and_none_of_our_records(tmp_path, store):
    lacking = write_jsonl(tmp_path / "a.jsonl", [{"text": f"a{n}"} for n in range(30)])
    having = write_jsonl(tmp_path / "b.jsonl", [{"text": f"b{n}", "u": "x"} for n in range(30)])
    shares = {"train": 0.7, "validation": 0.3}
    output = tmp_path / "out"
    build_text(output, lacking, having, store=store, keep=["u?"], split_into=shares)
    expected = {split: rows_in(output / split) for split in shares}
    assert len({row["text"] for rows in expected.values() for row in rows}) == 60
    assert loaded(tmp_path, output) == expected
    assert loaded(tmp_path, BUILDERS[store], data_dir=output) == expected
    assert loaded(tmp_path, output / "validation") == {"train": expected["validation"]}
    assert notices(output) == []


def test_splits_of_other_names_load_by_the_folder_and_get_a_notice(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": f"a{n}"} for n in range(30)])
    output = build_text(tmp_path / "out", source, split_into={"train": 0.5, "held_out": 0.5})
    assert loaded(tmp_path, output)["held_out"] == rows_in(output / "held_out")
    assert "'held_out'" in notices(output)[0]


@both_formats
@pytest.mark.parametrize(
    ("keys", "row", "expected"),
    [
        (
            {"prompt": "Q: {q}", "completion": "{a}"},
            {"q": "x", "a": "y"},
            {"prompt": "Q: x", "completion": "y"},
        ),
        ({"prompt": "{q}", "train_on": "none"}, {"q": "x"}, {"prompt": "x"}),
        (
            {"chosen": "{a}", "rejected": "{b}"},
            {"a": "x", "b": "y"},
            {"chosen": "x", "rejected": "y"},
        ),
        (
            {"messages": "m"},
            {"m": [{"from": "human", "value": "Hi"}, REPLY | {"weight": 1}]},
            {"messages": [USER, REPLY]},
        ),
        ({"messages": "m", "train_on": "none"}, {"m": [USER]}, {"prompt": [USER]}),
        (
            {"messages": "m", "chosen": "a", "rejected": "b"},
            {"m": [USER], "a": "Hello", "b": [USER, OTHER]},
            {"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]},
        ),
    ],
)
def test_other_kinds_have_trls_columns(tmp_path, store, keys, row, expected):
    source = {"path": write_jsonl(tmp_path / "a.jsonl", [row]), **keys}
    output = build_text(tmp_path / "out", source, store=store)
    assert rows_in(output) == [expected]
    if "chosen" in keys:
        assert loaded(tmp_path, output) == {"train": [expected]}


@pytest.mark.parametrize(
    "more", [{"weight": 0}, {"train": False}, {"reasoning": "Hm"}, {"name": "b"}]
)
def test_a_message_that_would_lose_something_is_a_bad_row(tmp_path, more):
    rows = [{"m": [USER, REPLY]}, {"m": [USER, REPLY | more]}]
    source = {"path": write_jsonl(tmp_path / "a.jsonl", rows), "messages": "m"}
    with pytest.raises(TokenmillError, match=r"a.jsonl, line 2: a message has .* or store tokens"):
        build_text(tmp_path / "out", source)
    assert rows_in(build_text(tmp_path / "out", source, max_bad_rows=1)) == [
        {"messages": [USER, REPLY]}
    ]


@pytest.mark.parametrize(
    ("keys", "settings", "message"),
    [
        ({}, {"pack": {"length": 8}}, "pack does not apply to stored text"),
        ({}, {"max_length": 8}, "max_length does not apply"),
        ({}, {"bos": True}, "bos does not apply"),
        ({}, {"shuffle": True}, "shuffle does not apply"),
        ({}, {"dtype": "int32"}, "dtype does not apply"),
        ({"max_tokens": 5}, {}, "max_tokens does not apply"),
        ({"special_tokens": "all"}, {}, "special_tokens does not apply"),
        ({"messages": "m", "train_on": "last"}, {}, "train_on: last does not apply"),
        ({"messages": "m", "tools": "t"}, {}, "tools does not apply"),
        ({"input_ids": "ids"}, {}, "Token ids cannot be stored as text"),
        ({}, {"keep": ["text"]}, "Two stored columns would be named 'text'"),
        ({}, {"split_into": {"a-b": 0.5, "c": 0.5}}, "takes no split named 'a-b'"),
        ({}, {"store": "csv"}, "Invalid enum value 'csv'"),
    ],
)
def test_what_only_tokens_can_do_is_refused_before_any_work(tmp_path, keys, settings, message):
    with pytest.raises(TokenmillError, match=message):
        build_text(tmp_path / "out", {"path": tmp_path / "missing.jsonl", **keys}, **settings)
    assert not (tmp_path / "out").exists()


def test_two_kinds_and_two_types_are_refused(tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "n": 1}])
    second = write_jsonl(tmp_path / "b.jsonl", [{"text": "b", "n": "one"}])
    with pytest.raises(TokenmillError, match="different kinds of example"):
        build_text(tmp_path / "out", first, {"path": second, "messages": "m"})
    with pytest.raises(TokenmillError, match=r"b.jsonl: in the kept column 'n', int is mixed with"):
        build_text(tmp_path / "out", first, second, keep=["n"])


def test_json_gets_null_for_a_number_that_it_cannot_hold(tmp_path):
    import pyarrow as pa

    pq.write_table(pa.table({"text": ["a", "b"], "x": [float("inf"), 1]}), tmp_path / "a.parquet")
    output = build_text(tmp_path / "out", tmp_path / "a.parquet", store="jsonl", keep=["x"])
    assert rows_in(output) == [{"text": "a", "x": None}, {"text": "b", "x": 1.0}]
    index = json.loads((output / ".records/index.json").read_text())
    assert index["tokenmill"]["ledger"]["changes"] == {"numbers_made_null": 1}


@both_formats
def test_it_is_a_source_of_the_same_rows(tmp_path, store):
    rows = [{"text": text, "n": n} for n, text in enumerate(AWKWARD)]
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    first = build_text(tmp_path / "first", source, store=store, keep=["n"], chunk_tokens=8)
    assert rows_in(build_text(tmp_path / "second", first, keep=["n"])) == rows


@both_formats
def test_a_job_does_not_read_its_own_output(tmp_path, store):
    write_jsonl(tmp_path / "in/a.jsonl", [{"text": "a"}])
    for _ in range(2):
        assert texts_in(build_text(tmp_path / "in/out", tmp_path / "in", store=store)) == ["a"]


def test_other_data_among_its_files_is_refused_and_a_glob_reads_either(tmp_path):
    output = build_text(tmp_path / "out", write_jsonl(tmp_path / "a.jsonl", [{"text": "ours"}]))
    write_jsonl(output / "more.jsonl", [{"text": "theirs"}])
    with pytest.raises(
        TokenmillError, match=r"more.jsonl lies among the text that tokenmill wrote"
    ):
        build_text(tmp_path / "both", output)
    assert texts_in(build_text(tmp_path / "first", output / "text-*")) == ["ours"]
    assert texts_in(build_text(tmp_path / "second", output / "more*")) == ["theirs"]


@both_formats
def test_metadata_comes_last_and_what_may_surprise_gets_a_notice(tmp_path, store):
    first = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "z": 1}])
    second = write_jsonl(tmp_path / "b.jsonl", [{"text": "b", "z": 2, "day": "2024-01-02"}])
    output = build_text(tmp_path / "out", first, second, store=store, keep=["z"], metadata=["day"])
    assert [list(row.items()) for row in rows_in(output)] == [
        [("text", "a"), ("z", 1), ("day", None)],
        [("text", "b"), ("z", 2), ("day", "2024-01-02")],
    ]
    said = " ".join(notices(output))
    assert "has no value for the metadata 'day'" in said
    assert ("'day' holds dates as text" in said) == (store == "jsonl")
