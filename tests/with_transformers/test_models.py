"""Real consumers of our batches and exports."""

import importlib

import numpy as np
import pytest
import torch
import transformers

from tests.finetuning.support import built, masked, numbered
from tests.support.datasets import build, build_from_ids, documents, write_jsonl
from tests.support.texts import AWKWARD, PROSE
from tokenmill import TokenLoader
from tokenmill.cli.main import main

T5 = "google-t5/t5-small"


def summed_loss(model, loader):
    with torch.no_grad():
        return sum(model(**batch, num_items_in_batch=1).loss.item() for batch in loader)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packing_does_not_change_the_loss(tmp_path, attention):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = transformers.LlamaConfig(vocab_size=300, initializer_range=0.5, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()
    examples = numbered([3, 17, 8, 30, 2, 11, 12, 25, 6, 9])
    packed = masked(tmp_path / "packed", examples, pack={"length": 32})
    alone = [
        {
            "input_ids": torch.tensor([ids]),
            "labels": torch.tensor([np.where(mask, ids, -100).tolist()]),
        }
        for ids, mask in examples
    ]
    expected = pytest.approx(summed_loss(model, alone), rel=1e-5)
    assert summed_loss(model, TokenLoader(packed, batch_size=3, evaluate=True)) == expected
    unpacked = masked(tmp_path / "unpacked", examples)
    assert summed_loss(model, TokenLoader(unpacked, batch_size=4, evaluate=True)) == expected
    batches = TokenLoader(packed, batch_size=3, evaluate=True)
    run_together = ({name: batch[name] for name in ("input_ids", "labels")} for batch in batches)
    assert summed_loss(model, run_together) != expected


def test_boundaries_equal_the_flattening_collators(tmp_path):
    examples = [([5, 6, 7], [1, 1, 1]), ([8, 9], [1, 1])]
    (ours,) = TokenLoader(masked(tmp_path, examples, pack={"length": 5}))
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    theirs = collator([{"input_ids": ids} for ids, _ in examples])
    torch.testing.assert_close(ours, dict(theirs, use_cache=False))


def test_a_tiny_t5_trains_on_batches_that_equal_its_own_collators(tmp_path):
    torch.manual_seed(0)
    rows = [
        {"q": f"summarize: {text}", "a": " ".join(text.split()[: 2 + n % 3])}
        for n, text in enumerate(PROSE)
    ]
    source = {"encoder_text": "{q}", "decoder_text": "{a}"}
    folder = built(tmp_path, rows, source, tokenizer=T5, max_length=24, overlong="truncate")
    config = transformers.T5Config(
        dropout_rate=0,
        d_model=16,
        d_ff=16,
        d_kv=8,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    model, tokenizer = (
        transformers.T5ForConditionalGeneration(config),
        transformers.AutoTokenizer.from_pretrained(T5),
    )

    (ours,) = TokenLoader(folder, batch_size=len(rows), shuffle=False, pad_to_multiple_of=8)
    features = [
        tokenizer(row["q"], text_target=row["a"], truncation=True, max_length=24) for row in rows
    ]
    theirs = transformers.DataCollatorForSeq2Seq(tokenizer, model, pad_to_multiple_of=8)(features)
    torch.testing.assert_close(ours, dict(theirs))

    optimizer, losses = torch.optim.Adam(model.parameters(), 0.05), []
    loader = TokenLoader(folder, batch_size=6)
    for batch in (batch for _ in range(15) for batch in loader):
        losses.append((loss := model(**batch).loss).item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    "name", [T5, "FacebookAI/xlm-roberta-base", "google-bert/bert-base-uncased"]
)
def test_default_delimiters_are_those_of_transformers(tmp_path, name):
    texts = [*PROSE, AWKWARD[2]]
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    expected = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    assert documents(build(tmp_path / "out", source, tokenizer=name)) == expected


@pytest.fixture(scope="module")
def megatron():
    with pytest.MonkeyPatch.context() as patch:
        # Importing it applies this decorator, which newer torch releases lack.
        patch.setattr(torch.jit, "script", lambda function: function, raising=False)
        return importlib.import_module("megatron.core.datasets.indexed_dataset")


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_megatron_reads_the_export_and_would_write_the_same_bytes(megatron, tmp_path, dtype):
    written = [ids for ids, _ in numbered([3, 900, 1, 40, 7], first=60_000)]
    folder = build_from_ids(tmp_path / "out", written, chunk_tokens=50, dtype=dtype)
    assert (
        main(["export", str(folder), "--format", "megatron", "--output", f"{tmp_path}/ours"]) == 0
    )
    reader = megatron.IndexedDataset(f"{tmp_path}/ours")
    assert [reader[number].tolist() for number in range(len(reader))] == written

    builder = megatron.IndexedDatasetBuilder(f"{tmp_path}/theirs.bin", np.dtype(dtype).type)
    for ids in written:
        builder.add_document(np.array(ids), [len(ids)])
    builder.finalize(f"{tmp_path}/theirs.idx")
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"ours.{suffix}").read_bytes() == (
            tmp_path / f"theirs.{suffix}"
        ).read_bytes()
