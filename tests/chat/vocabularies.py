"""Chat tokenizers, made of real vocabularies and a template's control tokens."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"


def definition_of(repo):
    return json.loads(Path(hf_hub_download(repo, "tokenizer.json")).read_bytes())


def small_gpt2(merges=3000):
    """GPT-2's first merges, which load in a fraction of the time."""
    definition = definition_of(GPT2)
    model = definition["model"]
    model["merges"] = model["merges"][:merges]
    model["vocab"] = {token: id_ for token, id_ in model["vocab"].items() if id_ < 256 + merges}
    return definition | {"added_tokens": []}


def small_t5(pieces=3000):
    definition = definition_of(T5)
    entries = definition["model"]["vocab"]
    kept = [entry for at, entry in enumerate(entries) if at < pieces or len(entry[0]) == 1]
    definition["model"]["vocab"] = kept
    return definition | {"added_tokens": definition["added_tokens"][:3]}


def sentencepiece(prepend="first"):
    """Like Llama 2's and Mistral's: a space before the text, and bytes for what else is unknown."""
    definition = small_t5()
    definition["model"]["vocab"] += [[f"<0x{byte:02X}>", -20.0] for byte in range(256)]
    definition["model"] |= {"type": "Unigram", "byte_fallback": True}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend, "split": False}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    decoder = {"type": "Sequence", "decoders": decoders}
    return definition | {"normalizer": None, "pre_tokenizer": spaces, "decoder": decoder}


def save(folder, definition, special=(), plain=(), rstrip=(), **settings):
    """Write a tokenizer with further added tokens, and return its location."""
    entries, added = definition["model"]["vocab"], list(definition["added_tokens"])
    ids = entries if isinstance(entries, dict) else {e[0]: at for at, e in enumerate(entries)}
    ids = ids | {token["content"]: token["id"] for token in added}
    for name in dict.fromkeys([*special, *plain]):
        if all(token["content"] != name for token in added):
            flags = dict.fromkeys(["single_word", "lstrip", "normalized"], False)
            flags["rstrip"] = name.startswith(rstrip)
            id_ = ids.setdefault(name, len(ids))
            added.append({"id": id_, "content": name, "special": name in special} | flags)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition | {"added_tokens": added}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)
