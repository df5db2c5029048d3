"""NumPy batches to torch tensors, and on to a device."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenmill.reader.collate import NumpyBatch

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("TokenLoader needs torch: pip install torch", name="torch") from error

TorchBatch = dict[str, Any]


def to_tensors(batch: NumpyBatch, pin_memory: bool = False) -> TorchBatch:
    def convert(array: Any) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if pin_memory else tensor

    return {name: convert(v) if isinstance(v, np.ndarray) else v for name, v in batch.items()}


def delivered(
    batches: Iterator[NumpyBatch], pin_memory: bool, target: torch.device | str | int | None
) -> Iterator[TorchBatch]:
    device = None if target is None else torch.device(target)
    if device is not None and device.type == "cuda":
        return _copied_ahead(batches, device)
    pin = pin_memory and torch.cuda.is_available()
    tensors = (to_tensors(batch, pin) for batch in batches)
    return tensors if device is None else (_moved(batch, device) for batch in tensors)


def _copied_ahead(batches: Iterator[NumpyBatch], device: torch.device) -> Iterator[TorchBatch]:
    """The next batch is copied on a stream of its own while this one is trained on."""
    copying = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def start_copy() -> TorchBatch | None:
        if (batch := next(batches, None)) is None:
            return None
        with torch.cuda.stream(copying):
            return _moved(to_tensors(batch, pin_memory=True), device, non_blocking=True)

    following = start_copy()
    while (current := following) is not None:
        training = torch.cuda.current_stream(device)
        training.wait_stream(copying)
        for value in filter(torch.is_tensor, current.values()):
            value.record_stream(training)  # or a later copy could reuse its memory too soon
        following = start_copy()
        yield current


def _moved(batch: TorchBatch, device: torch.device, non_blocking: bool = False) -> TorchBatch:
    return {
        name: value.to(device, non_blocking=non_blocking) if torch.is_tensor(value) else value
        for name, value in batch.items()
    }
