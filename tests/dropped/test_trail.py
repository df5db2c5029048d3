"""The trail of steps, as the inputs file stores it."""

from dataclasses import replace

import apache_beam as beam

from tests.corpus.support import inputs_of, tiny, write_files  # noqa: F401
from tests.dropped.support import brief, listed, texts
from tests.support.datasets import SMALL_TOKENIZER, build, write_jsonl
from tokenmill.transforms import Format, Read, Tokenize, WriteChunks


def no_mail(batch):
    return batch.filter(["@" not in text for text in batch.values("text")], "mail")


def no_digits(batch):
    return batch.filter([not text.isdigit() for text in batch.values("text")])


def test_each_step_has_its_settings_and_its_drops(tiny, tmp_path):
    own = [f"word {n}" for n in range(30)]
    rows = texts("", "to jo@example.org", *own, "1", *own[:2], "2", "3", "long " * 30, "4")
    out = build(
        tmp_path / "out",
        {"path": write_jsonl(tmp_path / "in.jsonl", rows), "sample": 1.0},
        clean=[no_mail, no_digits],
        dedup=True,
        split_into={"a": 0.7, "b": 0.3},
        max_length=20,
        overlong="drop",
        shuffle=True,
        chunk_tokens=500,
        seed=7,
    )
    (source,) = inputs_of(out / "a")["sources"]
    assert source["steps"] == [
        {"name": "read", "settings": {"sample": 1.0, "seed": 7}},
        {"name": "format", "settings": {"text": "{text}"}, "dropped": {"empty": 1}},
        {
            "name": "function",
            "settings": {"call": "no_mail"},
            "dropped": {"mail": 1},
        },
        {
            "name": "function",
            "settings": {"call": "no_digits"},
            "dropped": {"filtered": 4},
        },
        {"name": "dedup", "dropped": {"duplicate": 2}},
        {"name": "split", "settings": {"split_into": {"a": 0.7, "b": 0.3}, "seed": 7}},
        {"name": "tokenize", "settings": {"dtype": "uint16", "bos": False, "eos": True}},
        {
            "name": "max_length",
            "settings": {"max_length": 20, "overlong": "drop"},
            "dropped": {"too_long": 1},
        },
        {"name": "write", "settings": {"chunk_tokens": 500, "shuffle": True, "seed": 7}},
    ]
    assert len(listed(out, "function")) == 5


def test_a_functions_file_is_not_in_the_trail(tmp_path):
    (code := tmp_path / "steps.py").write_text("def same(value):\n    return value\n")
    source = {"path": write_jsonl(tmp_path / "in.jsonl", texts("a")), "map": f"{code}:same"}
    out = build(tmp_path / "out", source, clean=[{"function": f"{code}:same"}])
    read, _, function, *_ = inputs_of(out)["sources"][0]["steps"]
    assert (read["settings"], function["settings"]) == ({"map": "same"}, {"call": "same"})


def test_rows_that_a_pipelines_own_steps_remove_or_add_are_recorded(tmp_path):
    def swap(batch):
        """It removes as many rows as it adds, so no count shows it."""
        return replace(batch, rows=batch.rows.take([0, 0, 2, 3]))

    path = write_jsonl(tmp_path / "in.jsonl", texts("a", "b", "7", "d"))
    with beam.Pipeline("FnApiRunner") as pipeline:
        _ = (
            pipeline
            | Read(path)
            | beam.Map(swap)
            | Format()
            | beam.Map(no_digits)
            | Tokenize(SMALL_TOKENIZER)
            | beam.Map(lambda batch: replace(batch, rows=batch.rows[:2]))
            | WriteChunks(out := tmp_path / "out")
        )
    assert brief(out, "beam") == [("in.jsonl", row, "filtered") for row in (2, 3, 4)]
    steps = inputs_of(out)["sources"][0]["steps"]
    assert [(s["name"], s.get("dropped"), s.get("added")) for s in steps] == [
        ("read", None, None),
        ("beam", {"filtered": 1}, 1),
        ("format", None, None),
        ("beam", {"filtered": 1}, None),
        ("tokenize", None, None),
        ("beam", {"filtered": 1}, None),
        ("write", None, None),
    ]
