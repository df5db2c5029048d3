import pytest

from tests.chat import vocabularies
from tests.chat.chats import PLAIN, SPECIAL, Model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    definitions = {
        "bytes": vocabularies.small_gpt2(),
        "t5": vocabularies.small_t5(),
        "sentencepiece": vocabularies.sentencepiece(),
    }
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    return {
        kind: Model(vocabularies.save(tmp_path_factory.mktemp(kind), d, SPECIAL, PLAIN, **names))
        for kind, d in definitions.items()
    }


@pytest.fixture(scope="session")
def model(models):
    return models["bytes"]
