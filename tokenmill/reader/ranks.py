"""Which share of each step this process takes."""

import logging
import os
import sys
from functools import cache
from numbers import Integral
from typing import NamedTuple

from tokenmill.errors import UsageError

# A task of these need not be a data-parallel rank: it may be one of many separate experiments.
_OTHER_LAUNCHERS = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),  # Open MPI
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),  # MVAPICH
    ("PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI
    ("SLURM_PROCID", "SLURM_NTASKS"),  # last, since mpirun may run inside a Slurm job
]


class Rank(NamedTuple):
    rank: int
    world_size: int


def explicit_rank(rank: int | None, world_size: int | None) -> Rank | None:
    if rank is None and world_size is None:
        return None
    are_whole = isinstance(rank, Integral) and isinstance(world_size, Integral)
    if rank is None or world_size is None or not are_whole or not 0 <= rank < world_size:
        raise UsageError(
            "Give rank and world_size together, with 0 <= rank < world_size, or neither. "
            f"Got rank={rank} and world_size={world_size}."
        )
    return Rank(int(rank), int(world_size))


def process_group_rank() -> Rank | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size())
    return None


def launcher_rank() -> Rank:
    """Read the rank from the variables that torchrun sets."""
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not world_size:
        _warn_of_other_launchers()
    if world_size in ("", "1"):
        return Rank(0, 1)
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise UsageError(
            f"WORLD_SIZE is {world_size!r} but RANK is {rank!r}. Start the process group first, "
            "or pass rank and world_size."
        )
    return Rank(int(rank), int(world_size))


def _warn_of_other_launchers() -> None:
    for rank_name, size_name in _OTHER_LAUNCHERS:
        size = os.environ.get(size_name, "")
        if rank_name in os.environ and size.isdecimal() and int(size) > 1:
            _warn_once(rank_name, size_name, int(size))
            return


@cache
def _warn_once(rank_name: str, size_name: str, size: int) -> None:
    logging.getLogger("tokenmill").warning(
        f"{size_name} is {size}, but there is no process group and no WORLD_SIZE, so every task "
        "gets the same batches. Start the process group first, or give TokenLoader "
        f'rank=int(os.environ["{rank_name}"]) and world_size=int(os.environ["{size_name}"]). '
        "If each task is meant to read everything, pass rank=0 and world_size=1."
    )
