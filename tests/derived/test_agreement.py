"""Parents, mixtures and models must agree in their tokenizers, chat templates and EOS."""

import json
from itertools import islice

import pytest
from torch.utils.data import DataLoader

from tests.chat import vocabularies
from tests.derived.support import derive, rows_of, web
from tests.fuzz.forge import sealed_index
from tests.golden.make import FOLDER
from tests.support.datasets import SMALL_TOKENIZER, build, build_from_ids, documents, write_jsonl
from tests.support.texts import sentences, stored
from tokenmill import TokenLoader, TokenmillError
from tokenmill.shards.agreement import ModelTokenizer, check_agreement
from tokenmill.shards.dataset import Shards
from tokenmill.storage import open_folder
from tokenmill.tokenizing.definition import vocabulary
from tokenmill.tokenizing.tokenizer import load_tokenizer

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
END, STOP = 400, 401


def tokenizer(folder, eos="<end>", template=TEMPLATE):
    definition = json.loads((SMALL_TOKENIZER / "tokenizer.json").read_text())
    special = ["<end>", "<stop>", "<spare_1>"]
    return vocabularies.save(folder, definition, special, eos_token=eos, chat_template=template)


def chat_source(folder, name="chats"):
    rows = [{"messages": [CHAT[0] | {"content": name}, CHAT[1]]}] * 8
    return {"path": write_jsonl(folder / f"{name}.jsonl", rows), "messages": "messages"}


def chats(folder, name, **settings):
    made_with = tokenizer(folder / f"{name}-tokenizer", **settings)
    return build(folder / name, chat_source(folder, name), tokenizer=made_with, pack={"length": 64})


def text(folder, name, eos="<end>", **settings):
    made_with = tokenizer(folder / f"{name}-tokenizer", eos)
    return web(folder, name, seed=len(name), tokenizer=made_with, metadata=[], **settings)


def completions(folder, name, eos="<end>"):
    rows = [{"q": name, "a": "Hello"}] * 8
    source = {"path": write_jsonl(folder / f"{name}.jsonl", rows), "prompt": "{q}"}
    made_with = tokenizer(folder / f"{name}-tokenizer", eos)
    settings = {"tokenizer": made_with, "pack": {"length": 64}}
    return build(folder / name, source | {"completion": "{a}"}, **settings)


def derived(folder, one, other):
    return derive(folder / "both", one, other)


def mixed(folder, one, other):
    return next(iter(TokenLoader({one: 1, other: 1}, 64, 2)))


@pytest.mark.parametrize("join", [derived, mixed])
@pytest.mark.parametrize(
    ("make", "difference", "message"),
    [
        (chats, {"template": f"# {TEMPLATE}"}, "different chat templates"),
        (chats, {"eos": "<stop>"}, "different EOS tokens, the ids 40[01] and 40[01]"),
        (completions, {"eos": "<stop>"}, "different EOS tokens, the ids 40[01] and 40[01]"),
        (text, {"eos": "<stop>"}, "different EOS tokens, the ids 40[01] and 40[01]"),
    ],
)
def test_other_templates_and_ends_are_not_joined(tmp_path, join, make, difference, message):
    one, other = make(tmp_path, "one"), make(tmp_path, "other", **difference)
    with pytest.raises(TokenmillError, match=message):
        join(tmp_path, one, other)
    assert not (tmp_path / "both").exists()
    # The record outlives a derivation.
    child = derive(tmp_path / "child", other, pack={"length": 64})
    with pytest.raises(TokenmillError, match=message):
        join(tmp_path, one, child)
    join(tmp_path, one, make(tmp_path, "made again"))


@pytest.mark.parametrize("eos", ["<end>", "<stop>"])
def test_plain_text_goes_with_chats_whatever_ends_it(tmp_path, eos):
    one, other = chats(tmp_path, "chats"), text(tmp_path, "text", eos)
    assert mixed(tmp_path, one, other)["input_ids"].shape == (2, 64)
    both = derived(tmp_path, one, other)
    assert documents(both) == documents(one) + documents(other)
    for third in chats(tmp_path, "c", template=f"# {TEMPLATE}"), text(tmp_path, "t", "<spare_1>"):
        with pytest.raises(TokenmillError, match="different"):
            derive(tmp_path / "all", both, third)


def test_completions_end_as_chats_do_whatever_ends_plain_text(tmp_path):
    answers = completions(tmp_path, "answers")
    assert mixed(tmp_path, answers, text(tmp_path, "text", "<stop>"))["input_ids"].shape == (2, 64)
    with pytest.raises(TokenmillError, match="different EOS tokens"):
        mixed(tmp_path, answers, chats(tmp_path, "chats", eos="<stop>"))


def test_raw_chats_must_get_the_template_of_the_parent_beside_them(tmp_path):
    parent, raw = chats(tmp_path, "parent"), chat_source(tmp_path)
    other = tokenizer(tmp_path / "other", template=f"# {TEMPLATE}")
    with pytest.raises(TokenmillError, match=r"parent and source 2 .* different chat templates"):
        derive(tmp_path / "out", parent, raw, tokenizer=other)
    assert not (tmp_path / "out").exists()
    (own := tmp_path / "own.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode() + b"\n")
    both = derive(tmp_path / "out", parent, raw, tokenizer=other, chat_template=str(own))
    assert len(rows_of(both)) == 16


@pytest.mark.parametrize("join", [derived, mixed])
def test_ids_without_a_tokenizer_are_joined_once_they_have_one(tmp_path, join):
    known = web(tmp_path, metadata=[])
    bare = build_from_ids(tmp_path / "bare", stored(sentences(9)))
    with pytest.raises(TokenmillError, match=f"bare records no tokenizer.*from: {bare}"):
        join(tmp_path, known, bare)
    join(tmp_path, known, derive(tmp_path / "named", bare, tokenizer=SMALL_TOKENIZER))
    vouched = derive(tmp_path / "vouched", known, bare, check_ids=False)
    assert documents(vouched) == documents(known) + documents(bare)


def test_a_released_dataset_is_mixed_with_a_new_one(tmp_path):
    old = FOLDER / "narrow"
    new = derive(tmp_path / "new", {"from": old, "limit": 9})
    assert next(iter(TokenLoader({old: 1, new: 1}, 4, 2)))["input_ids"].shape == (2, 4)


def without_record(dataset):
    """Make it a dataset of an earlier release, and give the index that a rerun would write."""
    recorded = (dataset / "index.json").read_text()
    index = json.loads(recorded)
    del index["tokenmill"]["content"]["framing"]
    (dataset / "index.json").write_bytes(sealed_index(index))
    return recorded


def rows_from(loader, steps):
    return [batch["input_ids"].tolist() for batch in islice(loader, steps)]


@pytest.mark.parametrize("step", [0, 3])
def test_a_state_replays_after_a_rerun_has_shown_that_its_datasets_differ(tmp_path, step):
    one, other = chats(tmp_path, "one"), chats(tmp_path, "other", template=f"# {TEMPLATE}")
    indexes = {dataset: without_record(dataset) for dataset in (one, other)}
    released = TokenLoader({one: 1, other: 1}, 64, 2)
    rows_from(released, step)
    state, expected = released.state_dict(), rows_from(released, 4)
    for dataset, recorded in indexes.items():
        (dataset / "index.json").write_text(recorded)

    for load in (TokenLoader.load_state_dict, TokenLoader.continue_from):
        load(resumed := TokenLoader({one: 1, other: 1}, 64, 2), state)
        assert rows_from(resumed, 4) == expected
        assert rows_from(DataLoader(resumed.as_dataset(), batch_size=None), 1)
    grown = TokenLoader({one: 1, other: 1, chats(tmp_path, "third"): 1}, 64, 2)
    grown.continue_from(state)
    for new_run in (grown, TokenLoader({one: 1, other: 1}, 64, 2)):
        with pytest.raises(TokenmillError, match="different chat templates"):
            rows_from(new_run, 1)


def test_a_chat_model_takes_text_with_another_end_only_beside_chats(tmp_path):
    datasets = text(tmp_path, "text", "<stop>"), chats(tmp_path, "chats")
    plain, spoken = (Shards(open_folder(each, None)) for each in datasets)
    ids = vocabulary(load_tokenizer(tmp_path / "chats-tokenizer").parsed())
    model = ModelTokenizer("the model", ids, TEMPLATE, [END])
    check_agreement([plain, spoken], model)
    with pytest.raises(TokenmillError, match="is the id 401, but the model stops only at"):
        check_agreement([plain], model)


def check_model(dataset, renamed=None, **served):
    ids = vocabulary(load_tokenizer(f"{dataset}-tokenizer").parsed())
    ids = {(renamed or {}).get(token, token): id_ for token, id_ in ids.items()} | {"<new>": 403}
    check_agreement(
        [Shards(open_folder(dataset, None))], ModelTokenizer("the model", ids, **served)
    )


@pytest.mark.parametrize(
    ("served", "message"),
    [
        ({"renamed": {"<end>": "<stop>", "<stop>": "<end>"}}, "'<stop>' has the id 401 there"),
        ({"renamed": {"a": "b", "b": "a"}}, "'b' has the id 66 there, and 65 here"),
        ({"renamed": {"<stop>": "<pad>"}}, "the id 401 is '<stop>' there, and '<pad>' here"),
        ({"chat_template": f"# {TEMPLATE}"}, "another chat template"),
        ({"eos_ids": [STOP]}, "is the id 400, but the model stops only at"),
    ],
)
def test_a_model_must_mean_the_same_by_the_ids(tmp_path, served, message):
    data = chats(tmp_path, "data")
    with pytest.raises(TokenmillError, match=message):
        check_model(data, **served)
    check_model(data, {"<spare_1>": "<think>"}, chat_template=TEMPLATE, eos_ids=[STOP, END])
