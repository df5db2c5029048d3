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


def loaded(folder, beside=None, **sizes):
    """A model from a folder, which may also hold a tokenizer."""
    tiny(**sizes).save_pretrained(folder)
    if beside is not None:
        beside.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def with_control_tokens(*names):
    extended = tokenizer.__wrapped__()
    extended.add_special_tokens({"additional_special_tokens": list(names)})
    return extended


def test_the_tokenizer_beside_the_model_is_compared_unless_one_is_given(tmp_path, data):
    def train(model, **given):
        return trained_tokens(make(tmp_path, TokenLoader(data, 4), model=model, given=given))

    assert train(loaded(tmp_path / "same", tokenizer())) == [[1, 2, 3, 300]]
    other = loaded(tmp_path / "other", transformers.AutoTokenizer.from_pretrained(GPT2))
    with pytest.raises(TokenmillError, match=r"than the tokenizer of .*other:.*processing_class"):
        train(other)
    assert train(other, processing_class=tokenizer()) == [[1, 2, 3, 300]]


@pytest.mark.parametrize("is_given", [False, True])
def test_swapped_control_tokens_are_refused_but_added_ones_are_not(tmp_path, is_given):
    with_control_tokens("<|ask|>", "<|stop|>").save_pretrained(tmp_path / "tokenizer")
    data = build_from_ids(tmp_path / "data", [[400, 2, 3, 401]], tmp_path / "tokenizer")

    def train(name, served):
        model = loaded(tmp_path / name, None if is_given else served)
        given = {"processing_class": served if is_given else None}
        return trained_tokens(make(tmp_path, TokenLoader(data, 4), model=model, given=given))

    with pytest.raises(TokenmillError, match=r"<\|stop\|>.* has the id 401 there, and 400 here"):
        train("swapped", with_control_tokens("<|stop|>", "<|ask|>"))
    more = with_control_tokens("<|ask|>", "<|stop|>", "<|tool|>")
    assert train("more", more) == train("fewer", tokenizer()) == [[400, 2, 3, 401]]


def test_a_loaded_model_without_a_tokenizer_is_judged_by_its_size(tmp_path, data):
    def train(model, **given):
        return trained_tokens(make(tmp_path, TokenLoader(data, 4), model=model, given=given))

    large = loaded(tmp_path / "large", vocab_size=2000)
    with pytest.raises(TokenmillError, match="a tokenizer of 400 ids, but the model has 2,000"):
        train(large)
    assert train(large, processing_class=tokenizer()) == [[1, 2, 3, 300]]
    assert train(tiny(vocab_size=2000)) == train(loaded(tmp_path / "small")) == [[1, 2, 3, 300]]


def test_wrong_validation_data_is_refused_before_any_step(tmp_path, data):
    other = TokenLoader(build_from_ids(tmp_path / "other", [[1, 2]], GPT2), 4, evaluate=True)
    given = {"processing_class": tokenizer(), "eval_dataset": {"other": other}}
    trainer = make(tmp_path, TokenLoader(data, 4), given=given, eval_strategy="epoch")
    with pytest.raises(TokenmillError, match="another tokenizer"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_an_id_without_an_embedding_is_refused_but_an_unused_one_is_not(tmp_path, data):
    with pytest.raises(TokenmillError, match="the id 300, but the model has embeddings for only"):
        make(tmp_path, TokenLoader(data, 4), model=tiny(vocab_size=300)).train()
    trainer = make(tmp_path, TokenLoader(data, 4), model=tiny(vocab_size=301))
    assert trained_tokens(trainer) == [[1, 2, 3, 300]]


def test_what_only_looks_like_a_loader_is_refused(tmp_path, data):
    for wrong in (data, open_dataset(data), TokenLoader(data, 4).as_dataset()):
        with pytest.raises(TokenmillError, match=r"train_dataset is a \w+. Give the loader itself"):
            make(tmp_path, wrong)
