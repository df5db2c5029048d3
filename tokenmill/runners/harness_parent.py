"""The parent of a pool's workers. It imports what they share, and forks one for each request.

Flink asks for new workers in every stage, and each would otherwise spend seconds on imports. The
pool runs this file by its path, so the tokenmill that it imports is the one that the job sent.
"""

import gc
import json
import multiprocessing
import os
import select
import sys
from importlib import import_module
from typing import NoReturn

from tokenmill.runners import harness
from tokenmill.runners.startup import import_beam


def main() -> NoReturn:
    """Each line of input is a request. A blank line means that no more will come."""
    import_beam(lean=True)
    import_module("tokenmill.transforms")
    gc.freeze()
    context = multiprocessing.get_context("fork")
    while request := sys.stdin.readline().strip():
        context.Process(target=_work, args=json.loads(request)).start()
    # The input becomes readable again only when the pool ends.
    while multiprocessing.active_children() and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    for worker in multiprocessing.active_children():
        worker.kill()
        worker.join()
    os._exit(0)


def _work(control_address: str, worker_id: str) -> None:
    # A worker ends when its input does, which now happens if this parent is killed.
    parent = multiprocessing.parent_process()
    assert parent is not None
    sys.stdin = os.fdopen(parent.sentinel)
    harness.main(control_address, worker_id)


if __name__ == "__main__":
    main()
