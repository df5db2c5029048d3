"""A loader's batches as a torch dataset, with its steps dealt to the DataLoader's workers."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from torch.utils.data import IterableDataset, get_worker_info

from tokenmill.errors import TokenmillError
from tokenmill.reader.consumers import check_consumer, refuse_second_sharding
from tokenmill.reader.tensors import TorchBatch, to_tensors

if TYPE_CHECKING:
    from tokenmill.reader.loader import TokenLoader


class _Progress(msgspec.Struct):
    """How far one worker has come in a pass."""

    began: dict[str, Any]  # the loader's state when the pass began
    yielded: Annotated[int, msgspec.Meta(ge=0)]
    step_size: int


class BatchDataset(IterableDataset[TorchBatch]):
    """Workers get copies of the loader, so it is `set_epoch` that moves on to the next epoch."""

    def __init__(self, loader: "TokenLoader") -> None:
        self._loader = loader
        self._progress: _Progress | None = None
        self._is_resumed = self._has_served_as_worker = False

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless the loader is already within it."""
        loader = self._loader
        stream = loader._stream
        # Accelerate calls this on every rank, before it starts any worker.
        refuse_second_sharding(loader._rank())
        if stream.epochs.length and not stream.settings.evaluate and loader.epoch != epoch:
            ahead = stream.epochs.start(epoch) - stream.position
            loader.seek(max(0, loader.step + ahead // self._step_size()))

    def __iter__(self) -> Iterator[TorchBatch]:
        loader, info = self._loader, get_worker_info()
        is_new_pass = self._has_served_as_worker and not self._is_resumed
        if is_new_pass and loader._stream.epochs.length is None:
            return _refusal()
        progress = self._begin_pass()
        starts, first_step = loader._stream.step_starts(loader._rank()), loader.step
        if info is None:
            loader.seek(first_step + min(progress.yielded, len(starts)))
            return self._batches(starts[progress.yielded :], progress, moves_loader=True)
        self._has_served_as_worker = True
        own = starts[info.id :: info.num_workers]
        return self._batches(own[progress.yielded :], progress, moves_loader=False)

    def _begin_pass(self) -> _Progress:
        loader, stream = self._loader, self._loader._stream
        if self._is_resumed and self._progress:
            self._is_resumed = False
            loader.load_state_dict(self._progress.began)
            return self._progress
        if stream.settings.evaluate:
            loader.seek(0)
        elif self._has_served_as_worker:
            # Persistent workers cannot know where a pass was left, so all go to its end.
            loader.seek(loader.step + len(stream.step_starts(loader._rank())))
        self._progress = _Progress(loader.state_dict(), 0, self._step_size())
        return self._progress

    def _batches(
        self, starts: range, progress: _Progress, moves_loader: bool
    ) -> Iterator[TorchBatch]:
        loader = self._loader
        check_consumer(loader._stream.batching.rows, loader._rank())
        for step, batch in enumerate(loader._stream.batches(loader._rank(), starts), loader.step):
            progress.yielded += 1
            if moves_loader:
                loader.seek(step + 1)
            yield to_tensors(batch)

    def state_dict(self) -> dict[str, Any]:
        """Return this worker's progress, which torchdata's StatefulDataLoader saves."""
        progress = self._progress or _Progress(self._loader.state_dict(), 0, self._step_size())
        return msgspec.structs.asdict(progress)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            progress = msgspec.convert(state, _Progress)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise TokenmillError(
                f"This is not the state of a loader's dataset: {error}. "
                "A TokenLoader's own state goes to TokenLoader.load_state_dict."
            ) from None
        if progress.step_size != self._step_size():
            raise TokenmillError(
                f"The workers' state was saved with {progress.step_size} samples a step, not "
                f"{self._step_size()}. To change that, resume from the TokenLoader's own state."
            )
        self._progress, self._is_resumed = progress, True

    def _step_size(self) -> int:
        return self._loader._stream.step_size(self._loader._rank())


def _refusal() -> Iterator[TorchBatch]:
    """This is a generator, since an error in `__iter__` would end the worker unexplained."""
    yield from ()
    raise TokenmillError(
        "Persistent workers cannot start a second pass over a mixture without epochs. "
        "Keep one iterator, or give the loader epoch_samples."
    )
