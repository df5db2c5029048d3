"""Preferences and prompts against TRL's and transformers' own preparation of the same raw rows."""

from functools import cache
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl

from tests.finetuning.support import built, masked, numbered, plain
from tests.support.datasets import GPT2
from tests.support.manual import example, run_python
from tests.with_transformers.runs import (
    TokenDPOTrainer,
    TokenRewardTrainer,
    TokenSFTTrainer,
    comparing,
    make,
    tiny,
    tokenizer,
)
from tokenmill import TokenLoader, TokenmillError, open_dataset
from tokenmill.huggingface import TokenTrainer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = [
    ("The sky is", " blue.", " green, or so I hear."),
    ("I play foot", "ball", " in mouth"),
    ("Count.\n\n", "One, two.", "\nNo."),
    ("Say «ça»: ", "ça va", "ça ira 🙂"),
    ("2+2=", "4", "44"),
]
TEXTS = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in ANSWERS]
SIDES = ("chosen", "rejected")
TEMPLATES = {name: f"{{{name}}}" for name in TEXTS[0]}
COLUMNS = {side: side for side in SIDES}
EARLIER = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello!"}]
CHATS = [
    {"prompt": [*EARLIER * (number % 2), {"role": "user", "content": row["prompt"]}]}
    | {side: [{"role": "assistant", "content": row[side]}] for side in SIDES}
    for number, row in enumerate(TEXTS)
]


def without_prompts(rows):
    return [{side: row["prompt"] + row[side] for side in SIDES} for row in rows]


SHAPES = {
    "text": (GPT2, TEXTS, TEMPLATES),
    "text alone": (GPT2, without_prompts(TEXTS), {side: TEMPLATES[side] for side in SIDES}),
    "replies": (SMOL, CHATS, {"messages": "prompt", **COLUMNS}),
    "conversations": (SMOL, without_prompts(CHATS), {"messages": [], **COLUMNS}),
}
TRAINERS = {trl.DPOTrainer: TokenDPOTrainer, trl.RewardTrainer: TokenRewardTrainer}
each_trainer = pytest.mark.parametrize("kind", TRAINERS)
loaded = cache(transformers.AutoTokenizer.from_pretrained)


@pytest.mark.parametrize("shape", SHAPES)
def test_ids_and_masks_are_those_of_trl(tmp_path, shape):
    name, rows, source = SHAPES[shape]
    folder = built(tmp_path, rows, source, tokenizer=name)
    for kind, ours in TRAINERS.items():
        given = {"processing_class": loaded(name)}
        theirs = comparing(tmp_path, kind, datasets.Dataset.from_list(rows), given)
        loader = TokenLoader(folder, batch_size=len(rows), shuffle=False)
        trainer = comparing(tmp_path, ours, loader, given)
        trainer.model.resize_token_embeddings(len(loaded(name)), mean_resizing=False)
        batch = next(iter(trainer.get_train_dataloader()))
        assert plain(batch) == plain(theirs.data_collator(list(theirs.train_dataset)))


@each_trainer
def test_a_step_has_the_loss_and_the_weights_that_trl_gets_from_raw_rows(tmp_path, kind):
    rows = [row | {"margin": number / 2} for number, row in enumerate(TEXTS)]
    folder = built(tmp_path, rows, TEMPLATES, keep=["margin"])
    raw, step = datasets.Dataset.from_list(rows), {"per_device_train_batch_size": 5, "optim": "sgd"}
    # The model's padding id is not the dataset's, and a reward model looks for it.
    given = {"processing_class": tokenizer.__wrapped__()}
    given["processing_class"].pad_token = "~"
    theirs = comparing(tmp_path, kind, raw, given, per_device_eval_batch_size=8, **step)
    ours = comparing(tmp_path, TRAINERS[kind], TokenLoader(folder, batch_size=5), given, **step)
    assert ours.train().training_loss == pytest.approx(theirs.train().training_loss, rel=1e-5)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())
    loss = ours.evaluate(TokenLoader(folder, batch_size=2, evaluate=True))["eval_loss"]
    assert loss == pytest.approx(theirs.evaluate(raw)["eval_loss"], rel=1e-4)


def test_rewards_are_predicted_pair_by_pair(tmp_path):
    folder = built(tmp_path, TEXTS, TEMPLATES)
    rows = open_dataset(folder).to_huggingface(tmp_path / "cache")
    plain_trainer = comparing(tmp_path, trl.RewardTrainer, rows, per_device_eval_batch_size=1)
    trainer = comparing(tmp_path, TokenRewardTrainer, TokenLoader(folder))
    ours = trainer.predict(TokenLoader(folder, batch_size=2, evaluate=True)).predictions
    with torch.no_grad():
        batches = plain_trainer.get_eval_dataloader(plain_trainer.train_dataset)
        theirs = torch.cat([plain_trainer.model.eval()(**batch).logits for batch in batches])
    torch.testing.assert_close(torch.tensor(ours), theirs, atol=1e-4, rtol=1e-4)


def test_the_manual_trains_with_dpo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    built(tmp_path, TEXTS, TEMPLATES).rename("data/dpo")
    args = comparing(tmp_path, TokenDPOTrainer, TokenLoader("data/dpo")).args
    given = {"model": tiny(), "reference": tiny(), "args": args, "tokenizer": tokenizer()}
    trainer = run_python(example("docs/finetuning.md", "class TokenDPOTrainer"), **given).trainer
    assert trainer.train().global_step == 2


def test_a_trainer_refuses_data_that_it_would_learn_wrongly(tmp_path):
    pairs = TokenLoader(built(tmp_path / "pairs", TEXTS, TEMPLATES))
    prompts = TokenLoader(
        built(tmp_path / "asks", TEXTS, {"prompt": "{prompt}", "train_on": "none"})
    )
    examples = TokenLoader(masked(tmp_path / "examples", numbered([4])))
    for kind in (TokenTrainer, TokenSFTTrainer):
        with pytest.raises(TokenmillError, match="would learn the rejected answers too"):
            make(tmp_path, pairs, kind).train()
    with pytest.raises(TokenmillError, match="holds prompts"):
        make(tmp_path, prompts).train()
    with pytest.raises(TokenmillError, match="the loader holds examples"):
        comparing(tmp_path, TokenDPOTrainer, examples).train()
    with pytest.raises(TokenmillError, match="Turn precompute_ref_log_probs off"):
        comparing(tmp_path, TokenDPOTrainer, pairs, precompute_ref_log_probs=True)

    class OwnLoss(TokenTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return model(**inputs).loss

    assert make(tmp_path, pairs, OwnLoss, per_device_train_batch_size=1).train().global_step == len(
        TEXTS
    )


def test_prompts_are_those_of_apply_chat_template(tmp_path):
    folder = built(tmp_path, CHATS, {"messages": "prompt", "train_on": "none"}, tokenizer=SMOL)
    theirs = loaded(SMOL).apply_chat_template(
        [row["prompt"] for row in CHATS],
        add_generation_prompt=True,
        padding=True,
        tokenizer_kwargs={"padding_side": "left"},
    )
    batch = next(iter(TokenLoader(folder, batch_size=len(CHATS), shuffle=False)))
    assert plain(batch) == dict(theirs)
