"""The saved state of a loader."""

import json
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any

import msgspec

from tokenmill.errors import TokenmillError
from tokenmill.reader.mixture import LAST_POSITION
from tokenmill.reader.order import ORDER_VERSION

_Position = Annotated[int, msgspec.Meta(ge=0, le=LAST_POSITION)]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
_Weight = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class OrderSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """With the data and the weights, these decide which sample stands at each position."""

    seq_len: _Positive | None
    seed: int = 0
    shuffle: bool = True
    shuffle_width: Annotated[int, msgspec.Meta(ge=64, le=2**20, multiple_of=64)] = 256
    shift_labels: bool = False
    evaluate: bool = False


class State(msgspec.Struct, frozen=True):
    order_version: _Positive
    settings: OrderSettings
    data: list[str]  # digests, in the order of the weights
    paths: list[str]  # only to name the data: it may move
    weights: list[tuple[_Position, list[_Weight]]]  # all that have applied so far
    position: _Position
    step: Annotated[int, msgspec.Meta(ge=0)]


def encode_state(state: State) -> dict[str, Any]:
    # Not msgspec's JSON, which refuses the name of a folder that is not UTF-8.
    return dict(json.loads(json.dumps(msgspec.to_builtins(state))))


def decode_state(saved: Any) -> State:
    version = saved.get("order_version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > ORDER_VERSION:
        raise TokenmillError(
            f"The loader state has order version {version}, but this tokenmill knows up to "
            f"version {ORDER_VERSION}. Upgrade tokenmill."
        )
    try:
        state = msgspec.convert(saved, State)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _not_a_state(str(error)) from None
    starts = [start for start, _ in state.weights]
    if starts[:1] != [0] or any(a >= b or b > state.position for a, b in pairwise(starts)):
        raise _not_a_state("its weights are out of order")
    counts = {len(state.paths), *(len(weights) for _, weights in state.weights)}
    if counts != {len(state.data)} or not all(any(weights) for _, weights in state.weights):
        raise _not_a_state("its weights do not match its data")
    return state


def check_resumable(saved: State, current: State) -> None:
    if saved.data != current.data:
        raise TokenmillError(
            f"The state was saved for other data than {', '.join(current.paths)}: for "
            f"{', '.join(saved.paths)} as it was then. Use those same datasets (a weight may be "
            "0), or start without the state."
        )
    for name in saved.settings.__struct_fields__:
        before, now = getattr(saved.settings, name), getattr(current.settings, name)
        if before != now:
            raise TokenmillError(
                f"The state was saved with {name}={before}, but this loader has {name}={now}, "
                "which gives another order. Use the same value, or start without the state."
            )


def _not_a_state(cause: str) -> TokenmillError:
    return TokenmillError(f"This is not a state from TokenLoader.state_dict(): {cause}.")
