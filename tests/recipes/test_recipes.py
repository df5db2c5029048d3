"""Each shipped recipe, with only its locations pointed at stand-ins of the same shape."""

import json
import pickle
import shutil
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import yaml
import zstandard

from tests.support.datasets import SMALL_TOKENIZER, documents, ledger, write_jsonl
from tests.support.hub import as_jsonl, as_parquet, card, hub  # noqa: F401
from tests.support.manual import ROOT
from tests.support.s3 import s3  # noqa: F401
from tests.support.texts import decoded, own_ids, sentences, stored
from tokenmill import Recipe, TokenLoader, run

RECIPES = ROOT / "recipes"
T5 = "google-t5/t5-small"


def run_recipe(name, output, **locations):
    recipe = replace(Recipe.load(RECIPES / f"{name}.yaml"), **locations)
    return run(recipe, output=output, workers=2)


@pytest.mark.slow
def test_tinyllama(hub, s3, tmp_path):
    web, held_out, code = sentences(300, 0), sentences(20, 1), sentences(100, 2)

    def shard(texts):
        return zstandard.compress(as_jsonl({"text": t, "meta": {"set": "C4"}} for t in texts))

    slimpajama = {
        f"train/chunk{n}/example_train_{n}.jsonl.zst": shard(web[n * 100 :][:100]) for n in range(3)
    }
    slimpajama["validation/chunk1/example_holdout_0.jsonl.zst"] = shard(held_out)
    hub.publish("cerebras/SlimPajama-627B", slimpajama)
    hub.publish(
        "bigcode/starcoderdata",
        {"c/train-00000.parquet": as_parquet([{"content": t} for t in code])},
    )
    storage = hub.options | {"s3": s3.options}
    built = run_recipe("tinyllama", s3.root, tokenizer=SMALL_TOKENIZER, storage=storage)
    found = {name: [ids.tolist() for ids in dataset] for name, dataset in built.items()}
    assert found == {
        "slimpajama/train": stored(web),
        "slimpajama/val": stored(held_out),
        "starcoder": stored(code),
    }

    weights = {f"{s3.root}/slimpajama/train": 0.693584, f"{s3.root}/starcoder": 0.306416}
    loader = TokenLoader(
        weights, seq_len=32, batch_size=100, shift_labels=True, storage_options=storage
    )
    for batch in islice(loader, 10):
        assert batch["labels"][:, :-1].equal(batch["input_ids"][:, 1:])
    drawn = loader.passes[f"{s3.root}/starcoder"] * (built["starcoder"].tokens // 33)
    assert drawn == pytest.approx(306, abs=3)


@pytest.mark.slow
def test_hub_mix(hub, tmp_path):
    def one_file(repo, **cells):
        hub.publish(repo, {"data/train-00000-of-00001.parquet": as_parquet([cells])})

    taco = "multilingual-instruction-tuning-dataset /multi"
    names = {"lingual-alpaca-52k-gpt-4": None, "linugal-dolly-15k": "in"}
    rows = {
        name: [{"instruction": "do", "input": cell, "output": "done"}]
        for name, cell in names.items()
    }
    hub.publish(
        "saillab/taco-datasets",
        {f"{taco}{n}/Welsh.json": json.dumps(r).encode() for n, r in rows.items()},
    )
    for repo, column, count in [
        ("xu-song/cc100-samples", "text", 100),
        ("bigcode/the-stack-smol-xs", "content", 2),
    ]:
        hub.publish(repo, {f"{repo.partition('/')[2]}.py": b"never run"})
        converted = {
            f"{n:02d}/train/0000.parquet": as_parquet([{column: f"{column} {n}"}])
            for n in range(count)
        }
        hub.publish(repo, converted, "refs/convert/parquet")
    maths = {
        f"{split}.json": as_jsonl([{"question": split, "answer": "a"}])
        for split in ("train", "val", "test")
    }
    hub.publish(
        "rvv-karma/Math-QA",
        maths | {"README.md": card(default={name[:-5]: name for name in maths})},
    )
    one_file("yirenc/general_knowledge_boolean", question="is it", answer=True, passage="It is")
    one_file("fblgit/simple-math", instruction="1 + 1", output=2.0)
    hub.publish(
        "MuskumPillerum/General-Knowledge", {"output.json": b'[{"Question": "Q", "Answer": null}]'}
    )
    emoji = {"short description": "SUN", "tags": ["hot", "day"], "LLM description": "A star"}
    one_file("badrex/llm-emoji-dataset", character="☀", unicode="U+2600", **emoji)
    one_file("nampdn-ai/tiny-textbooks", text="unused", textbook="book")
    one_file("ontocord/fineweb-permissive-multilingual-2m", text="web")
    one_file("gair-prox/open-web-math-pro", text="maths")
    one_file("m-a-p/CodeFeedback-Filtered-Instruction", query="query", answer="answer")
    one_file("HuggingFaceH4/CodeAlpaca_20K", prompt="prompt", completion="completion")
    one_file("microsoft/orca-math-word-problems-200k", question="sum", answer="007")
    hub.publish(
        "iamtarun/python_code_instructions_18k_alpaca",
        {"train.csv": b"instruction,input,output\nsort,,ok\n"},
    )

    run_recipe("hub-mix", tmp_path, tokenizer=SMALL_TOKENIZER, storage=hub.options)
    assert documents(tmp_path / "corpus") == stored(
        [
            *[
                "do  done",
                "do in done",
                *(f"text {n}" for n in range(100)),
                "content 0",
                "content 1",
            ],
            *["test a", "train a", "val a", "is it? True. It is", "1 + 1 = 2.0", "Q "],
            *["☀ U+2600 SUN hot, day A star", "book", "web", "maths", "query answer"],
            *["prompt completion", "sum 007", "sort  ok"],
        ]
    )


def test_open_llama(tmp_path):
    shutil.copy(RECIPES / "open_llama.py", tmp_path)
    turns = [{"from": who, "value": str(n)} for n, who in enumerate(["gpt", *["human", "gpt"] * 2])]
    shards = {
        "wudao-00": [{"title": "题", "content": "文"}],
        "pile-00": [{"text": text} for text in sentences(30)],
        "pile-01": [{"text": "last"}],
        "belle-00": [
            {"instruction": "a", "input": "b", "output": "c "},
            {"instruction": "a", "output": ""},
        ],
        "self_instruct-00": [{"instruction": "d", "output": "e"}],
        "sharegpt-00": [{"conversations": turns}],
    }
    for name, rows in shards.items():
        write_jsonl(tmp_path / f"raw/part-{name}.jsonl.zst", rows)
    run_recipe("open-llama", tmp_path, tokenizer=SMALL_TOKENIZER, folder=tmp_path)
    instructions = ["user:a\nb\nsystem:c", "user:d\nsystem:e"] * 2
    exchanges = ["user:1\nsystem:2", "user:3\nsystem:4"]
    assert documents(tmp_path / "pretrain") == stored(
        ["题\n文", *sentences(30), "last", *instructions, *exchanges]
    )

    ranks = [
        list(TokenLoader(tmp_path / "pretrain", 32, 2, rank=rank, world_size=2))
        for rank in range(2)
    ]
    rows = [
        tuple(row) for batches in ranks for batch in batches for row in batch["input_ids"].tolist()
    ]
    assert len(set(rows)) == len(rows) == 4 * len(ranks[0]) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "held_out"),
    [("govreport", ["test"]), ("govreport-whole-train", ["validation", "test"])],
)
def test_govreport(hub, tmp_path, name, held_out):
    def rows(numbers):
        ids = [[n] * 8191 + [2] for n in numbers]
        return as_parquet([{"input_ids": row, "labels": [-100] * 8000 + row[8000:]} for row in ids])

    files = {
        "data/train-0.parquet": rows(range(100, 180)),
        "data/validation-0.parquet": rows(range(200, 210)),
    }
    hub.publish("regisss/scrolls_gov_report_preprocessed_mlperf_2", files)
    run_recipe(name, tmp_path, storage=hub.options)
    paths = {split: tmp_path / f"nemo/{split}.npy" for split in ("training", "validation", "test")}
    packs = {split: np.load(path, allow_pickle=True) for split, path in paths.items()}
    numbers = {split: [pack["input_ids"][0] for pack in found] for split, found in packs.items()}
    assert all(numbers.values())
    assert sorted(n for split in held_out for n in numbers[split]) == list(range(200, 210))
    assert sorted(n for split in numbers if split not in held_out for n in numbers[split]) == list(
        range(100, 180)
    )
    assert len(numbers["training"]) >= 70
    first = packs["training"][0]
    assert (first["loss_mask"], first["seq_start_id"]) == ([0] * 7999 + [1] * 192 + [0], [0])

    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    run_recipe(name, tmp_path, storage=hub.options)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == written


def figure(number):
    series = [
        {"name": f"line {n}", "data": [{"x": x, "y": x / 2} for x in range(n + 1)]}
        for n in range(2)
    ]
    return {
        "all_text": " ".join(sentences(200, number)),
        "captions": {
            "title": [f"Figure {number}."],
            "p": ["word " * 300 if number == 0 else "Sales."],
        },
        "fig_id": f"f{number}",
        "fig_index": {f"f{number}": [(100, 105), (4000, 4005), (9000, 9005)]},
        "task1": {"output": {"chart_type": "line" if number % 2 else "bar"}},
        **[{"task6": {"output": {"data series": series}}}, {"task6": None}, {}][number % 3],
    }


@pytest.mark.slow
def test_pmc_charts(s3, tmp_path):
    for split, count in {"train": 12, "test": 4}.items():
        s3.put(f"data/pmc_data_{split}.pkl", pickle.dumps([figure(n) for n in range(count)]))
    text = (RECIPES / "pmc-charts.yaml").read_text().replace("s3://decoychart", s3.root)
    keys = yaml.safe_load(
        text.replace("{anon: true, region_name: ap-southeast-2}", json.dumps(s3.options))
    )
    run(Recipe(**keys, folder=RECIPES), output=tmp_path, workers=2)

    (batch,) = TokenLoader(tmp_path / "seq/train", batch_size=32)
    assert Counter(batch["task"]) == {"caption": 24, "series_name": 8}
    assert len(set(map(tuple, batch["input_ids"].tolist()))) > 16  # the repeats vary
    assert batch["input_ids"].shape[1] <= 1024
    assert batch["labels"].shape == batch["decoder_input_ids"].shape == (32, 256)
    assert ledger(tmp_path / "seq/train")["changes"]["truncated_examples"] >= 2

    (batch,) = TokenLoader(tmp_path / "seq/val", batch_size=6, evaluate=True, pad_labels=True)
    assert batch["labels"][2].tolist()[:8] == [*own_ids("Figure 1. Sales.", T5), 1, 0, 0, 0]

    batches = list(TokenLoader(tmp_path / "generate", batch_size=4, evaluate=True))
    assert [name for each in batches for name in each["fig_id"]] == [
        "f0",
        "f0",
        "f1",
        "f2",
        "f3",
        "f3",
        "",
        "",
    ]
    assert decoded(batches[1]["input_ids"][1], T5).startswith("series_name: Figure 3. Sales.</s>")

    (batch,) = TokenLoader(tmp_path / "continuous/val", batch_size=2, evaluate=True)
    assert batch["chart_type"] == ["bar", "line"]
    assert [points.tolist() for points in batch["series"][1]] == [[0], [0, 0.5]]
