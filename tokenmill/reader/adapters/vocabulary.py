"""Notice data that was tokenized for another model, which would train without any error."""

from collections.abc import Mapping
from typing import Any

import torch

from tokenmill.errors import UsageError
from tokenmill.shards.dataset import Shards
from tokenmill.wording import excerpt

_REMEDY = "Build the dataset with the model's own tokenizer."
# Models round their embeddings up, and users add tokens, but by less than the larger of these.
_SPARE_IDS, _SPARE_SHARE = 1024, 0.1


def embedded_ids(model: torch.nn.Module) -> int | None:
    """Return how many ids a model has embeddings for, if it tells."""
    try:
        return int(model.get_input_embeddings().num_embeddings)  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return None


def check_ids(ids: torch.Tensor, embedded: int | None) -> None:
    """On a GPU, such an id would fail later and without a reason.

    Sizes alone cannot tell, since a tokenizer may list ids that its texts never get.
    """
    if embedded and ids.numel() and (highest := int(ids.max())) >= embedded:
        raise UsageError(
            f"The data has the id {highest:,}, but the model has embeddings for only {embedded:,} "
            f"ids. {_REMEDY} If you added tokens, call model.resize_token_embeddings."
        )


def size_warning(shards: Shards, embedded: int | None) -> str | None:
    size = shards.content.tokenizer.vocab_size if shards.content.tokenizer else None
    if not (size and embedded) or embedded - size <= max(_SPARE_IDS, size * _SPARE_SHARE):
        return None
    return (
        f"{shards.folder} was made with a tokenizer of {size:,} ids, but the model has "
        f"{embedded:,}, so the ids probably mean other tokens to it. {_REMEDY}"
    )


def check_same_ids(shards: Shards, stored: Mapping[str, int], tokenizer: Any) -> None:
    """Only the tokens that both spell alike are compared, and a few may have been moved."""
    given = tokenizer.get_vocab()
    shared = [token for token in stored if token in given]
    moved = [token for token in shared if stored[token] != given[token]]
    if 2 * len(moved) > len(shared):
        token = max(moved, key=stored.__getitem__)
        raise UsageError(
            f"{shards.folder} was made with another tokenizer than the trainer's: {excerpt(token)} "
            f"has the id {stored[token]:,} there, and {given[token]:,} here. {_REMEDY}"
        )
