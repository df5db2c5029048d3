"""The parent of the local runner's workers. It imports Beam once, forks them, and watches them."""

import gc
import logging
import multiprocessing
import os
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from tokenmill.runners.quiet import quiet_beam


def main(descriptors: Sequence[int]) -> NoReturn:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    lifeline, *connections = map(Connection, descriptors)
    gc.disable()  # imports make many objects and no garbage
    with quiet_beam():
        import tokenmill.transforms  # noqa: F401
        from tokenmill.runners.bundles import serve
    logging.getLogger("apache_beam").setLevel(logging.CRITICAL)  # errors go to the driver
    gc.freeze()
    gc.enable()

    def work(own: Connection) -> None:
        for connection in (lifeline, *connections):
            if connection is not own:
                connection.close()
        serve(own)

    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=work, args=[connection]) for connection in connections]
    for worker in workers:
        worker.start()
    for connection in connections:
        connection.close()
    try:
        # The driver never writes to the lifeline: it becomes readable when the driver is gone.
        if lifeline not in (ended := wait([lifeline, *(w.sentinel for w in workers)])):
            dead = next(worker for worker in workers if worker.sentinel in ended)
            dead.join()
            lifeline.send(dead.exitcode)
    finally:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.join()
        os._exit(0)


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]])
