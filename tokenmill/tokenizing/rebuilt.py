"""transformers rebuilds some rules of `tokenizer.json` from the settings beside it.

Where those settings state a rule, it is followed. Where transformers departs from the model's
files by itself, the files are followed, and the user is told.
"""

from typing import Any

from tokenmill.tokenizing.definition import Definition
from tokenmill.tokenizing.repository import Repository, read_settings

_LLAMA_CLASSES = ("LlamaTokenizer", "CodeLlamaTokenizer")
_PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # These load the file as it is.
# So do these types of model, although their settings name Llama's class.
_PLAIN_MODELS = {"mistral", "mixtral", "phi3", "phi3_v", "phimoe", "jamba", "llava", "llava_next"}
_PLAIN_MODELS |= {"vipllava", "arctic", "ernie4_5", "ernie4_5_moe", "internlm2", "internlm3"}
_PLAIN_MODELS |= {"minicpm3", "minicpmv", "openvla", "h2ovl_chat", "paddleocr_vl"}
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_SPACE = "▁"
_LEGACY_SPACES = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": _SPACE},
        {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
    ],
}
_NOTICE = (
    "The tokenizer's settings name the class {name}, for which AutoTokenizer of "
    "transformers 5 may leave out the {rule} rule of tokenizer.json, and then gives some texts "
    "other ids. tokenmill follows the file, and so does PreTrainedTokenizerFast.from_pretrained: "
    "load it so for inference. Or save AutoTokenizer's with save_pretrained, and use that folder."
)


def with_stated_rules(
    definition: Definition, config: dict[str, Any], repository: Repository
) -> tuple[Definition, str | None]:
    """Give the definition that the settings call for, and a notice if transformers' differs."""
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    normalizer, splitter = (definition.get(key) or {} for key in ("normalizer", "pre_tokenizer"))
    if name in _PLAIN_CLASSES:
        return definition, None
    if name in _LLAMA_CLASSES:
        has_spaces = normalizer == _LEGACY_SPACES or splitter.get("type") == "Metaspace"
        model_type = has_spaces and read_settings(repository, "config.json").get("model_type")
        if not has_spaces or str(model_type) in _PLAIN_MODELS:
            return definition, None
        return _with_stated_spaces(definition, config, name)
    if normalizer.get("type") == "BertNormalizer":
        stated = {rule: config.get(key) for key, rule in _BERT_SETTINGS.items()}
        stated = {rule: value for rule, value in stated.items() if isinstance(value, bool)}
        return definition | {"normalizer": normalizer | stated}, None
    if splitter.get("type") == "ByteLevel" and isinstance(config.get("add_prefix_space"), bool):
        stated = {"add_prefix_space": config["add_prefix_space"]}
        return definition | {"pre_tokenizer": splitter | stated}, None
    # GPT-2's class takes only the vocabulary from the file, and splits text as GPT-2 does.
    rules = (rule.get("type") for rule in splitter.get("pretokenizers") or ())
    rule = next((rule for rule in rules if rule != "ByteLevel"), None)
    is_left_out = rule and name == "GPT2Tokenizer"
    return definition, _NOTICE.format(name=name, rule=rule) if is_left_out else None


def _with_stated_spaces(
    definition: Definition, config: dict[str, Any], name: str
) -> tuple[Definition, str | None]:
    """Settle where SentencePiece's space goes: before a text, and after each special token."""
    is_legacy_file = definition.get("normalizer") == _LEGACY_SPACES
    legacy = config.get("legacy")
    if config.get("add_prefix_space") is False:
        scheme = "never"
    elif legacy is False:
        scheme = "first"
    elif is_legacy_file:
        return definition, _NOTICE.format(name=name, rule="Prepend")
    elif legacy and name == "LlamaTokenizer":
        scheme = "always"
    else:
        return definition, None
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
    definition = definition | {"pre_tokenizer": spaces}
    if is_legacy_file:
        definition |= {"normalizer": None}
    decoder = definition.get("decoder") or {}
    if scheme == "never" and "decoders" in decoder:  # No space was added, so none is taken off.
        kept = [each for each in decoder["decoders"] if each.get("type") != "Strip"]
        definition |= {"decoder": decoder | {"decoders": kept}}
    return definition, None
