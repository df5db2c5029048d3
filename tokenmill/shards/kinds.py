"""What a dataset of each `kind` stores. `index.json` names its kind by a key of this table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StoredKind:
    # A dataset states the lowest format version that can read it. So a new kind locks no older
    # reader out of the other kinds, and their datasets can still be appended to.
    version: int = 1
    has_tokens: bool = True
    has_mask: bool = False
    is_stream: bool = False  # Its documents are read as one run of tokens, which litdata can do.
    is_causal: bool = False  # Each token is trained from those before it, so it can be packed.
    has_encoder: bool = False  # The tokens outside its mask are an encoder's.
    is_preference: bool = False  # Each document has two sides, as `preferences.py` describes.


STORED_KINDS = {
    "text": StoredKind(is_stream=True, is_causal=True),
    "examples": StoredKind(has_mask=True, is_causal=True),
    "pairs": StoredKind(has_mask=True, has_encoder=True),
    "encoder_inputs": StoredKind(has_encoder=True),
    "columns": StoredKind(has_tokens=False),
    "preferences": StoredKind(version=2, has_mask=True, is_preference=True),
    "prompts": StoredKind(version=2),
    # These hold text, in files that `text_layout.py` describes.
    "parquet": StoredKind(version=2, has_tokens=False),
    "jsonl": StoredKind(version=2, has_tokens=False),
}


def latest_version() -> int:
    return max(kind.version for kind in STORED_KINDS.values())
