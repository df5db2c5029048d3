"""What TRL's trainers need beside a loader's batches: a first row, and means over real pairs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import recursively_apply

from tokenmill.reader.adapters.feeds import PairBatch
from tokenmill.reader.loader import TokenLoader


def stand_in_dataset(loader: TokenLoader) -> Any:
    """TRL's trainers insist on a `datasets.Dataset` while they are made, and read its first row.

    Only if that is a conversation do they let the template's end of turn stop generation.
    """
    import datasets

    row: dict[str, Any] = {"input_ids": [0], "labels": [0]}
    contents = (source.shards.content for source in loader._stream.sources)
    # Examples that have no record of their framing may be chats, and so count as such.
    if any(c.framing.chat_template if c.framing else c.stored.has_mask for c in contents):
        row["messages"] = [{"role": "user", "content": ""}]
    return datasets.Dataset.from_list([row])


@contextmanager
def counting_real_pairs(trainer: Any, batch: Any, mode: str) -> Iterator[None]:
    """Within this, a step's blank pairs count for nothing, and each real one counts equally."""
    if not isinstance(batch, PairBatch) or not hasattr(trainer, "_metrics"):
        yield
        return
    metrics = trainer._metrics[mode]
    counts = {name: len(values) for name, values in metrics.items()}
    has_blanks = batch.pairs < trainer.args.world_size
    with _without_blanks(trainer, batch.pairs, mode) if has_blanks else nullcontext():
        yield
    # TRL logs the plain mean of each list, so a step's value goes in once for each of its pairs.
    for name, values in metrics.items():
        values += values[counts.get(name, 0) :] * (batch.pairs - 1)


@contextmanager
def _without_blanks(trainer: Any, pairs: int, mode: str) -> Iterator[None]:
    """The first ranks have one real pair each, and the others a blank one."""
    rank, ranks = trainer.args.process_index, trainer.args.world_size
    gather, compute_loss = trainer.accelerator.gather, trainer.compute_loss

    def gather_real(tensors: Any) -> Any:
        return recursively_apply(lambda rows: rows[: len(rows) // ranks * pairs], gather(tensors))

    def real_loss(*args: Any, **kwargs: Any) -> Any:
        loss = compute_loss(*args, **kwargs)
        # The ranks' losses are averaged. That of a blank pair may be NaN, since it has no target.
        return loss * ranks / pairs if rank < pairs else torch.nan_to_num(loss) * 0

    with (
        _replaced(trainer.accelerator, "gather", gather_real),
        _replaced(trainer, "compute_loss", real_loss if mode == "train" else compute_loss),
    ):
        yield


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(owner)
    original = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes |= original
