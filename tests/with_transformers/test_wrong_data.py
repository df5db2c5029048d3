"""Data that is not for this model, or not in the form that the trainer takes."""

import pytest
import transformers

from tests.support.datasets import GPT2, SMALL_TOKENIZER, build_from_ids
from tests.with_transformers.runs import make, tiny, tokenizer, trained_tokens
from tokenmill import TokenLoader, TokenmillError, open_dataset


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return build_from_ids(tmp_path_factory.mktemp("data") / "d", [[1, 2, 3, 300]], SMALL_TOKENIZER)


def test_another_tokenizer_is_refused(tmp_path, data):
    given = {"processing_class": transformers.AutoTokenizer.from_pretrained(GPT2)}
    with pytest.raises(TokenmillError, match="another tokenizer than the trainer's"):
        make(tmp_path, TokenLoader(data, 4), given=given).train()


def test_a_far_larger_vocabulary_is_suspect_unless_the_tokenizer_shows_it_right(
    tmp_path, data, caplog
):
    for given, warnings in ({"processing_class": tokenizer()}, 0), ({}, 1):
        trainer = make(tmp_path, TokenLoader(data, 4), model=tiny(vocab_size=2000), given=given)
        assert trained_tokens(trainer) == [[1, 2, 3, 300]]
        assert caplog.text.count("a tokenizer of 400 ids, but the model has 2,000") == warnings


def test_an_id_without_an_embedding_is_refused_but_an_unused_one_is_not(tmp_path, data):
    with pytest.raises(TokenmillError, match="the id 300, but the model has embeddings for only"):
        make(tmp_path, TokenLoader(data, 4), model=tiny(vocab_size=300)).train()
    trainer = make(tmp_path, TokenLoader(data, 4), model=tiny(vocab_size=301))
    assert trained_tokens(trainer) == [[1, 2, 3, 300]]


def test_what_only_looks_like_a_loader_is_refused(tmp_path, data):
    for wrong in (data, open_dataset(data), TokenLoader(data, 4).as_dataset()):
        with pytest.raises(TokenmillError, match=r"train_dataset is a \w+. Give the loader itself"):
            make(tmp_path, wrong)
