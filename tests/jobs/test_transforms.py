import dataclasses

import apache_beam as beam
import pytest
from apache_beam.metrics import Metrics, MetricsFilter

from tests.support.datasets import SMALL_TOKENIZER, build, contents, documents, ledger, write_jsonl
from tests.support.texts import sentences, stored
from tokenmill import TokenmillError
from tokenmill.runners import LocalRunner
from tokenmill.transforms import (
    BatchRows,
    Format,
    LimitLength,
    Pack,
    Read,
    Split,
    Tokenize,
    WriteChunks,
)

TEXTS = sentences(60)


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", [{"text": t, "n": n} for n, t in enumerate(TEXTS)])


def run(start, output, *steps, runner="FnApiRunner", tokenize=None):
    """By default on Beam's stock engine, in this process."""
    pipeline = beam.Pipeline(runner)
    batches = start(pipeline) if not isinstance(start, beam.PTransform) else pipeline | start
    for number, step in enumerate(steps):
        batches |= f"step {number}" >> step
    _ = batches | Format() | (tokenize or Tokenize(SMALL_TOKENIZER)) | WriteChunks(output)
    return pipeline.run()


def test_transforms_give_a_recipes_bytes_even_across_a_shuffle(source, tmp_path):
    run(Read(source), tmp_path / "out", beam.Reshuffle())
    assert contents(tmp_path / "out") == contents(build(tmp_path / "recipe", source))


def test_write_chunks_shuffles_as_a_recipe_does(source, tmp_path):
    with beam.Pipeline("FnApiRunner") as pipeline:
        packs = pipeline | Read(source) | Format() | Tokenize(SMALL_TOKENIZER) | Pack(128)
        _ = packs | WriteChunks(tmp_path / "out", shuffle=True, seed=3)
    recipe = build(tmp_path / "recipe", source, pack={"length": 128}, shuffle=True, seed=3)
    assert contents(tmp_path / "out") == contents(recipe)


@pytest.mark.slow
def test_dicts_give_the_same_bytes_in_any_order(tmp_path):
    for name, texts in {"a": TEXTS[:10], "b": TEXTS[9::-1]}.items():
        run(
            beam.Create([{"text": text} for text in texts]),
            tmp_path / name,
            BatchRows(batch_bytes=100),
        )
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert sorted(documents(tmp_path / "a")) == sorted(stored(TEXTS[:10]))


def test_steps_can_use_any_column_and_rows_removed_by_hand_are_counted(source, tmp_path):
    def change(batch):
        batch = batch.filter([n % 2 == 0 for n in batch.values("n")], "odd")
        batch = batch.with_column("text", [text.upper() for text in batch.values("text")])
        return dataclasses.replace(batch, rows=batch.rows[1:])

    run(Read(source), tmp_path / "out", beam.Map(change))
    assert documents(tmp_path / "out") == stored(text.upper() for text in TEXTS[2::2])
    assert ledger(tmp_path / "out")["dropped"] == {"filtered": 1, "odd": 30}


def test_two_reads_are_ordered_by_their_source_numbers(source, tmp_path):
    other = write_jsonl(tmp_path / "z.jsonl", [{"text": "first"}])

    def both(pipeline):
        return (
            pipeline | "a" >> Read(source, source=1),
            pipeline | "b" >> Read(other),
        ) | beam.Flatten()

    run(both, tmp_path / "out")
    assert documents(tmp_path / "out") == stored(["first", *TEXTS])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (beam.Filter(lambda batch: batch.key.number != 1), "never reached WriteChunks"),
        (beam.FlatMap(lambda batch: [batch, batch]), "have the same key"),
        (beam.Map(lambda b: dataclasses.replace(b, rows=b.rows.select(["text"]))), "__row__"),
    ],
)
def test_a_step_that_breaks_the_accounts_is_an_error(source, tmp_path, step, message):
    with pytest.raises(Exception, match=message):
        run(Read(source, batch_bytes=1000), tmp_path / "out", step)
    assert not (tmp_path / "out/index.json").exists()


def test_fine_tuning_transforms_give_a_recipes_bytes(source, tmp_path):
    keys, shares = {"prompt": "{n}", "completion": "{text}"}, {"a": 0.7, "b": 0.3}
    with beam.Pipeline("FnApiRunner") as pipeline:
        examples = pipeline | Read(source) | Format(**keys, keep=["n"]) | Split(shares)
        _ = examples | Tokenize(SMALL_TOKENIZER) | Pack(40) | WriteChunks(tmp_path / "out")
    settings = {"keep": ["n"], "split_into": shares, "pack": {"length": 40}}
    assert contents(tmp_path / "out") == contents(
        build(tmp_path / "r", {"path": source, **keys}, **settings)
    )


def test_labels_are_not_ignored_without_format(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"input_ids": [1, 2], "labels": [-100, 2]}])
    with pytest.raises(Exception, match="would ignore 'labels'"), beam.Pipeline("FnApiRunner") as p:
        _ = p | Read(path) | Tokenize() | WriteChunks(tmp_path / "out")


@pytest.mark.parametrize(
    "make",
    [
        lambda path: Read(path, text_by="lines"),
        lambda path: Read(path, batch_bytes=0),
        lambda path: Format(keep="task"),
        lambda path: LimitLength(4.5),
    ],
)
def test_wrong_arguments_are_refused_when_a_transform_is_made(source, make):
    with pytest.raises(TokenmillError, match=r"text_by|batch_bytes|keep|length"):
        make(source)


def test_an_existing_dataset_is_refused_when_the_transform_is_made(source, tmp_path):
    with pytest.raises(TokenmillError, match="already holds a dataset"):
        WriteChunks(build(tmp_path / "out", source))


@pytest.mark.slow
def test_the_local_runner_keeps_metrics_and_reports_a_steps_error(source, tmp_path):
    def count(batch):
        Metrics.counter("test", "rows").inc(len(batch))
        return batch

    read = Read(source, batch_bytes=1000)
    result = run(read, tmp_path / "a", beam.Map(count), runner=LocalRunner(2))
    (counter,) = result.metrics().query(MetricsFilter().with_name("rows"))["counters"]
    assert counter.committed == len(TEXTS)
    with pytest.raises(TokenmillError, match="A step failed: ZeroDivisionError") as failure:
        run(
            Read(source),
            tmp_path / "b",
            beam.Map(lambda batch: batch.filter([1 // 0])),
            runner=LocalRunner(2),
        )
    assert "test_transforms.py" in failure.value.__notes__[0]
