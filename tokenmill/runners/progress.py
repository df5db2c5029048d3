"""Live progress, read from receipts: the one channel that every runner has while a job runs."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TextIO

from tqdm import tqdm

from tokenmill.errors import TokenmillError
from tokenmill.shards.workspace import Workspace
from tokenmill.wording import bytes_text, count_text, duration_text

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_BETWEEN_LINES = 5
_BAR = "{percentage:3.0f}%|{bar}| {desc}"


@dataclass
class Meter:
    total_bytes: int
    earlier_bytes: int = 0
    new_bytes: int = 0
    new_tokens: int = 0

    @property
    def done_bytes(self) -> int:
        return min(self.earlier_bytes + self.new_bytes, self.total_bytes)

    def describe(self, seconds: float) -> str:
        text = f"{bytes_text(self.done_bytes)} of {bytes_text(self.total_bytes)}"
        if not self.new_bytes:
            return text
        left = (self.total_bytes - self.done_bytes) * seconds / self.new_bytes
        rate = count_text(self.new_tokens / seconds)
        return f"{text}, {rate} tokens/s, {duration_text(left)} left"


class _Watcher:
    def __init__(self, meter: Meter, workspaces: Sequence[Workspace], stream: TextIO) -> None:
        self._meter, self._stream = meter, stream
        self._seen = {workspace: set(workspace.receipt_names()) for workspace in workspaces}
        self._started = self._printed = time.monotonic()
        self._bar = None
        if stream.isatty():
            total = meter.total_bytes or 1
            self._bar = tqdm(total=total, file=stream, bar_format=_BAR, leave=False, ncols=None)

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
        for workspace, seen in self._seen.items():
            new = set(workspace.receipt_names()) - seen
            for receipt in workspace.read_receipts(new):
                self._meter.new_bytes += receipt.stored_bytes
                self._meter.new_tokens += receipt.tokens
            seen |= new

    def _show(self) -> None:
        now, meter = time.monotonic(), self._meter
        text = meter.describe(now - self._started)
        if self._bar is not None:
            self._bar.n = meter.done_bytes
            self._bar.set_description_str(text)
        elif now - self._printed >= max(_SECONDS_BETWEEN_LINES, (now - self._started) / 50):
            self._printed = now
            share = meter.done_bytes / (meter.total_bytes or 1)
            print(f"{share:4.0%} {text}", file=self._stream, flush=True)


def tell(text: str) -> None:
    """Print above the bar, if there is one."""
    tqdm.write(text, sys.stderr)


@contextmanager
def show_progress(meter: Meter, workspaces: Sequence[Workspace]) -> Iterator[None]:
    """A bar on a terminal, and plain lines elsewhere."""
    stop = threading.Event()
    watcher = _Watcher(meter, workspaces, sys.stderr)
    thread = threading.Thread(target=watcher.watch, args=[stop], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
