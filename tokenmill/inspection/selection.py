"""Which positions of the global order a trace is about, and where each stood in its step."""

import logging
from dataclasses import dataclass, replace

from tokenmill.errors import UsageError
from tokenmill.reader.stream import Stream
from tokenmill.wording import counted

_LOG = logging.getLogger("tokenmill")
_GIVE_SIZES = "--world-size and --batch-size (in Python, world_size= and batch_size=)"


@dataclass(frozen=True)
class Steps:
    """Steps of one size, counted from a known one, as `TokenLoader.seek` counts them."""

    step: int
    position: int  # at which that step starts
    size: int | None
    world_size: int | None
    first_step: int  # of this leg of the run
    first_position: int

    @property
    def taken(self) -> tuple[int, int]:
        """Count the steps and the samples since the run last changed its course."""
        return self.step - self.first_step, self.position - self.first_position

    def place(self, position: int) -> tuple[int | None, int | None, int | None]:
        """Give a sample's step, rank and row in that rank's batch, so far as they are known."""
        if self.size is None:
            return None, None, None
        ahead, turn = divmod(position - self.position, self.size)
        if self.step + ahead < self.first_step:  # the steps were larger then
            return None, None, None
        row, rank = divmod(turn, self.world_size) if self.world_size else (None, None)
        return self.step + ahead, rank, row


def steps_of(stream: Stream, world_size: int | None, batch_size: int | None) -> Steps:
    """A state holds no sizes, but its position and step give the size of a step."""
    first_step = stream.earlier[-1].step if stream.earlier else 0
    steps = Steps(stream.step, stream.position, None, None, first_step, stream.order.start)
    if world_size and batch_size:
        return replace(steps, size=world_size * batch_size, world_size=world_size)
    count, samples = steps.taken
    is_even = samples and count > 0 and samples % count == 0
    return replace(steps, size=samples // count) if is_even else steps


def warn_of_guesses(steps: Steps) -> None:
    count, samples = steps.taken
    if steps.size and not steps.world_size:
        _LOG.warning(
            "Counting %s in every step. If that changed during the run, or to see ranks, give %s.",
            counted(steps.size, "sample"),
            _GIVE_SIZES,
        )
    elif steps.size and steps.size * count != samples:
        _LOG.warning(
            "%s took %s, so not all had %s. The step numbers and ranks hold only for those that "
            "did, back to the last change of size.",
            counted(count, "step"),
            counted(samples, "sample"),
            f"{steps.size:,}",
        )


def positions_of_step(steps: Steps, step: int, end: int) -> range:
    if steps.size is None:
        raise UsageError(f"The state does not tell the size of a step. Give {_GIVE_SIZES}.")
    start = steps.position + (step - steps.step) * steps.size
    if not steps.first_position <= start < end:
        first = max(steps.step - steps.taken[1] // steps.size, steps.first_step)
        last = steps.step + (end - 1 - steps.position) // steps.size
        raise UsageError(f"Step {step} is outside the run, whose steps are {first} to {last}.")
    return range(start, min(start + steps.size, end))


def last_positions(steps: Steps, count: int | None, end: int) -> range:
    """Give the last `count` positions, or those of the last step, which may pass the end."""
    if steps.position == 0:
        raise UsageError(
            "No sample has been taken yet. Name a step with --step (in Python, step=)."
        )
    stop = min(steps.position, end)
    if count is not None:
        return range(max(stop - count, steps.first_position), stop)
    size = steps.size or -(-steps.taken[1] // max(steps.taken[0], 1))
    if steps.size is None:
        _LOG.warning(
            "The steps differ in size, so these are the last %s, an average step. For the last "
            "step itself, give %s.",
            counted(size, "sample"),
            _GIVE_SIZES,
        )
    return range(max(steps.position - size, steps.first_position), stop)
