"""A loader's batches as a torch dataset, with its steps dealt to the DataLoader's workers."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset, get_worker_info

from tokenmill.errors import TokenmillError
from tokenmill.reader.tensors import TorchBatch, to_tensors

if TYPE_CHECKING:
    from tokenmill.reader.loader import TokenLoader


class BatchDataset(IterableDataset[TorchBatch]):
    """Workers get copies of the loader, so it is `set_epoch` that moves on to the next epoch."""

    def __init__(self, loader: "TokenLoader") -> None:
        self._loader = loader
        self._resumed: Mapping[str, Any] | None = None
        self._began: dict[str, Any] | None = None  # the loader's state when this pass began
        self._yielded = 0

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless the loader is already within it."""
        loader = self._loader
        stream = loader._stream
        if stream.epochs.length and not stream.settings.evaluate and loader.epoch != epoch:
            ahead = epoch * stream.epochs.length - stream.position
            loader.seek(max(0, loader.step + ahead // stream.step_size(loader._rank())))

    def __iter__(self) -> Iterator[TorchBatch]:
        loader, resumed, self._resumed = self._loader, self._resumed, None
        if loader._stream.settings.evaluate:
            loader.seek(0)
        if resumed:
            loader.load_state_dict(resumed["began"])
        self._began, self._yielded = loader.state_dict(), resumed["yielded"] if resumed else 0
        return self._batches()

    def _batches(self) -> Iterator[TorchBatch]:
        loader, info = self._loader, get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        stream, rank = loader._stream, loader._rank()
        starts, first_step = stream.step_starts(rank), stream.step
        own = starts[worker::workers][self._yielded :]
        for start, batch in zip(own, stream.batches(rank, own), strict=True):
            self._yielded += 1
            loader.seek(first_step + starts.index(start) + 1)
            yield to_tensors(batch)
        loader.seek(first_step + len(starts))

    def state_dict(self) -> dict[str, Any]:
        """For torchdata's StatefulDataLoader, which keeps one of these for each worker."""
        began = self._began or self._loader.state_dict()
        return {"began": began, "yielded": self._yielded, "step_size": self._step_size()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["step_size"] != self._step_size():
            raise TokenmillError(
                f"The workers' state was saved with {state['step_size']} samples a step, not "
                f"{self._step_size()}. To change that, resume from the TokenLoader's own state."
            )
        self._resumed = state

    def _step_size(self) -> int:
        return self._loader._stream.step_size(self._loader._rank())
