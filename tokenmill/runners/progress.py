"""Live progress, read from receipts: the one channel that every runner has while a job runs."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TextIO

from tqdm import tqdm

from tokenmill.errors import TokenmillError
from tokenmill.wording import bytes_text, count_text, duration_text
from tokenmill.writer.receipts import Receipts

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_BETWEEN_LINES = 5
_BAR = "{percentage:3.0f}%|{bar}| {desc}"


@dataclass
class Meter:
    """One pass over the input of some datasets."""

    label: str = ""
    sequel: str = ""  # what the job does once the pass is complete
    total_bytes: int = 0
    earlier_bytes: int = 0
    new_bytes: int = 0
    new_tokens: int = 0
    stores: dict[Receipts[Any], set[str]] = field(default_factory=dict)  # with the names seen

    def add(self, store: Receipts[Any], total_bytes: int, earlier_bytes: int) -> None:
        self.stores[store] = set(store.names())
        self.total_bytes += total_bytes
        self.earlier_bytes += earlier_bytes

    def look(self) -> bool:
        """Whether anything is new."""
        before = self.new_bytes
        for store, seen in self.stores.items():
            new = set(store.names()) - seen
            for receipt in store.read(new):
                self.new_bytes += receipt.stored_bytes
                self.new_tokens += receipt.tokens
            seen |= new
        return self.new_bytes > before

    @property
    def share(self) -> float:
        return min((self.earlier_bytes + self.new_bytes) / (self.total_bytes or 1), 1)

    def describe(self, seconds: float) -> str:
        done, total = self.share * self.total_bytes, self.total_bytes
        parts = [f"{self.label}{bytes_text(done)} of {bytes_text(total)}"]
        if self.sequel and self.share == 1:
            return f"{parts[0]}, {self.sequel}"
        if self.new_tokens:
            parts.append(f"{count_text(self.new_tokens / seconds)} tokens/s")
        if self.new_bytes:
            parts.append(f"{duration_text((total - done) * seconds / self.new_bytes)} left")
        return ", ".join(parts)


class _Watcher:
    """Shows the pass that moved last, timed over the periods in which it was shown."""

    def __init__(self, meters: Sequence[Meter], stream: TextIO) -> None:
        self._meters, self._stream = meters, stream
        self._shown, self._seconds = 0, [0.0] * len(meters)
        self._started = self._printed = self._looked = time.monotonic()
        self._bar = None
        if stream.isatty():
            self._bar = tqdm(total=1, file=stream, bar_format=_BAR, leave=False, ncols=None)

    def watch(self, stop: threading.Event) -> None:
        pause = _SECONDS_BETWEEN_LOOKS
        while not stop.wait(pause):
            began = time.monotonic()
            with suppress(TokenmillError):  # the job reports its own storage errors
                self._look()
            self._show()
            # Listing takes longer as receipts pile up, and must stay a small part of the work.
            pause = max(_SECONDS_BETWEEN_LOOKS, 20 * (time.monotonic() - began))
        if self._bar is not None:
            self._bar.close()

    def _look(self) -> None:
        for number, meter in enumerate(self._meters):
            if meter.look():
                self._shown = number

    def _show(self) -> None:
        now, meter = time.monotonic(), self._meters[self._shown]
        self._seconds[self._shown] += now - self._looked
        self._looked, text = now, meter.describe(self._seconds[self._shown])
        if self._bar is not None:
            self._bar.n = meter.share
            self._bar.set_description_str(text)
        elif now - self._printed >= max(_SECONDS_BETWEEN_LINES, (now - self._started) / 50):
            self._printed = now
            print(f"{meter.share:4.0%} {text}", file=self._stream, flush=True)


def tell(text: str) -> None:
    """Print above the bar, if there is one."""
    tqdm.write(text, sys.stderr)


@contextmanager
def show_progress(meters: Sequence[Meter]) -> Iterator[None]:
    """A bar on a terminal, and plain lines elsewhere."""
    stop = threading.Event()
    watcher = _Watcher(meters, sys.stderr)
    thread = threading.Thread(target=watcher.watch, args=[stop], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
