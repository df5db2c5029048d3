"""The worker processes of the local runner, seen from the driver."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from tokenmill.errors import TokenmillError

_SECONDS_TO_STOP = 5
# Each worker has one core, and threads must not start before the workers are forked.
_WORKER_SETTINGS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Pool:
    """Talks to workers over socket pairs, so no port is opened. A dead worker is an error."""

    def __init__(self, lifeline: Connection, connections: list[Connection]) -> None:
        self._lifeline, self._connections = lifeline, connections

    def __len__(self) -> int:
        return len(self._connections)

    def send(self, worker: int, message: object) -> None:
        try:
            self._connections[worker].send(message)
        except OSError:
            raise self._death() from None

    def receive(self) -> tuple[int, Any]:
        """The next message from any worker, and that worker's number."""
        ready = wait([self._lifeline, *self._connections])
        if self._lifeline not in ready:
            worker = next(n for n, each in enumerate(self._connections) if each in ready)
            with suppress(EOFError, OSError):
                return worker, self._connections[worker].recv()
        raise self._death()

    def _death(self) -> TokenmillError:
        how = "died"
        with suppress(EOFError, OSError):
            if self._lifeline.poll(_SECONDS_TO_STOP):
                code = self._lifeline.recv()
                how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return TokenmillError(
            f"A worker process {how}. If memory ran out, use fewer workers or a smaller "
            "chunk_tokens. Run the same command again to finish; completed work is kept."
        )


@contextmanager
def start_pool(workers: int) -> Iterator[Pool]:
    """Returns at once. The workers end with the block, or with this process if it is killed."""
    ours, theirs = zip(*(Pipe() for _ in range(workers + 1)), strict=True)
    descriptors = [connection.fileno() for connection in theirs]
    # A new interpreter, since this process may hold threads, CUDA or an unguarded main module.
    parent = subprocess.Popen(
        [sys.executable, "-P", "-m", "tokenmill.runners.worker", *map(str, descriptors)],
        env=_WORKER_SETTINGS | os.environ | {"PYTHONPATH": _search_path()},
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C reaches only the driver
    )
    try:
        for connection in theirs:
            connection.close()
        yield Pool(ours[0], list(ours[1:]))
    finally:
        ours[0].close()
        with suppress(subprocess.TimeoutExpired):
            parent.wait(_SECONDS_TO_STOP)
        if parent.returncode != 0:
            with suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
            parent.wait()
        for connection in ours:
            connection.close()


def _search_path() -> str:
    return os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
