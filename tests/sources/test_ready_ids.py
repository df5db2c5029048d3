"""Ready ids must be those of the tokenizer that they are stored under."""

import numpy as np
import pytest

from tests.chat.vocabularies import SMOLLM2, T5
from tests.support.corpora import write_megatron
from tests.support.datasets import GPT2, build, build_from_ids, documents, write_jsonl
from tests.support.texts import AWKWARD, PROSE, own_ids, sentences, stored
from tokenmill import TokenmillError

WRONG = "the ids do not look like those of"
WORDS = " ".join(PROSE).split()


def column(path, lists, **more):
    rows = [
        {"input_ids": ids} | {name: cells[row] for name, cells in more.items()}
        for row, ids in enumerate(lists)
    ]
    return {"path": write_jsonl(path, rows), **{name: name for name in rows[0]}}


def flat(folder, lists):
    np.save(folder / "a.npy", np.concatenate(lists))
    return {"path": folder / "a.npy", "format": "tokens", "eos_id": 0}


@pytest.mark.parametrize(
    "make",
    [
        lambda at, lists: column(at / "a.jsonl", lists),
        lambda at, lists: column(at / "a.jsonl", lists, labels=lists),
        lambda at, lists: write_megatron(at / "a", [[ids] for ids in lists]),
        lambda at, lists: {"from": build_from_ids(at / "bare", lists)},
        flat,
    ],
    ids=["column", "labels", "megatron", "parent", "flat"],
)
def test_ids_of_another_tokenizer_are_refused_unless_vouched_for(tmp_path, make):
    reversed_ids = [[400 - id_ for id_ in ids[:-1]] + [0] for ids in stored(PROSE)]
    source = make(tmp_path, reversed_ids)
    with pytest.raises(TokenmillError, match=f"{WRONG} .* check_ids: false"):
        build(tmp_path / "out", source, max_bad_rows=99)
    assert not (tmp_path / "out/index.json").exists()
    assert documents(build(tmp_path / "out", source, check_ids=False)) == reversed_ids


def test_one_wrong_file_is_found_among_right_ones(tmp_path):
    for number in range(8):
        lists = stored(sentences(4, number, words=30))
        wrong = [[400 - id_ for id_ in ids[:-1]] for ids in lists]
        source = column(tmp_path / f"in/{number}.jsonl", wrong if number == 5 else lists)
    with pytest.raises(TokenmillError, match=rf"5\.jsonl, line \d: {WRONG}"):
        build(tmp_path / "out", source | {"path": tmp_path / "in"})


@pytest.mark.slow
@pytest.mark.parametrize(("maker", "named"), [(SMOLLM2, GPT2), (GPT2, SMOLLM2), (T5, GPT2)])
def test_real_tokenizers_are_told_apart(tmp_path, maker, named):
    lists = [[id_ for id_ in own_ids(text, maker) if id_ < 49152] for text in PROSE]
    with pytest.raises(TokenmillError, match=WRONG):
        build_from_ids(tmp_path / "out", lists, named, check_ids=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOLLM2, T5, "google-bert/bert-base-uncased"])
def test_right_ids_pass_however_they_were_cut_joined_or_padded(tmp_path, name):
    whole = own_ids(" ".join(PROSE + AWKWARD * 4), name)
    short = [(" ".join(WORDS[at : at + 6]), " ".join(WORDS[at + 6 : at + 9])) for at in range(200)]
    apart = [(own_ids(prompt, name), own_ids(answer, name)) for prompt, answer in short]
    turns = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
    sources = [
        column(tmp_path / "cut.jsonl", [whole[at : at + 20] for at in range(0, len(whole), 20)]),
        column(tmp_path / "padded.jsonl", [[500] * 900 + whole[:99] + [13] * 900] * 3),
        column(tmp_path / "chats.jsonl", [own_ids(turns.format(*pair), name) for pair in short]),
        column(
            tmp_path / "spaced.jsonl",
            [own_ids(f"{prompt} Answer: ", name) + own_ids(a, name) for prompt, a in short],
        ),
        column(
            tmp_path / "masked.jsonl",
            [prompt + answer for prompt, answer in apart],
            labels=[[-100] * len(prompt) + answer for prompt, answer in apart],
        ),
    ]
    assert len(documents(build(tmp_path / "out", *sources, tokenizer=name))) > 600
