"""One Python worker of a portable runner. It ends with its job, or with its pool."""

import logging
import os
import sys
import threading
from typing import NoReturn

from tokenmill.runners.startup import import_beam


def main(control_address: str, worker_id: str) -> NoReturn:
    threading.Thread(target=_end_with_pool, daemon=True).start()
    import_beam(lean=True)
    import grpc

    from tokenmill.runners import internals

    internals.remember_signatures()
    logging.getLogger("apache_beam").setLevel(logging.CRITICAL)  # errors go to the driver
    threading.excepthook = lambda _: None  # Beam's threads all complain when a connection ends
    try:
        internals.serve_job_server(control_address, worker_id)
    except grpc.RpcError:
        os._exit(1)  # The runner is gone, and unfinished bundles must not linger.
    sys.stdout.flush()
    os._exit(0)


def _end_with_pool() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
