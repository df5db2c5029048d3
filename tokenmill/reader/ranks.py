"""Which share of each step this process takes."""

import os
import sys
from numbers import Integral
from typing import NamedTuple

from tokenmill.errors import UsageError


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
    """From torchrun's variables."""
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if world_size in ("", "1"):
        return Rank(0, 1)
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise UsageError(
            f"WORLD_SIZE is {world_size!r} but RANK is {rank!r}. Start the process group first, "
            "or pass rank and world_size."
        )
    return Rank(int(rank), int(world_size))
