"""From a saved loader state to the stream that it was saved from."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.inspection.find import find_datasets
from tokenmill.reader.batching import BatchOptions
from tokenmill.reader.state import State, decode_state
from tokenmill.reader.stream import Stream, digest_in_state
from tokenmill.settings import Location
from tokenmill.shards.dataset import Shards
from tokenmill.shards.index import INDEX
from tokenmill.shards.text_layout import has_index
from tokenmill.storage import Options, open_folder
from tokenmill.storage.base import without_secrets
from tokenmill.storage.tokens import check_one_host
from tokenmill.wording import listing

_LARGEST_FILE = 16 << 20  # a checkpoint given by mistake is not read whole
_HOW_TO_SAVE = (
    "Save the loader's state as JSON: json.dump(loader.state_dict(), file). From a checkpoint, "
    "dump torch.load(path)[key]; Lightning's key is 'TokenDataModule'."
)
_WHERE = "name its place with --data (in Python, data=)"


def read_state_file(location: str) -> Any:
    name, data = _first_bytes(location)
    if data.startswith((b"PK\x03\x04", b"\x80")):
        raise UsageError(
            f"{name} is a checkpoint or a pickle, which tokenmill never loads, since that can run "
            f"code. {_HOW_TO_SAVE}"
        )
    if len(data) > _LARGEST_FILE:
        raise UsageError(f"{name} is too large to be a loader's state. {_HOW_TO_SAVE}")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not JSON ({error}). {_HOW_TO_SAVE}") from None


def _first_bytes(location: str) -> tuple[str, bytes]:
    file = open_folder(location)  # its path is free of credentials
    if not file.place.is_local:
        data = file.place.read(file.path, 0, _LARGEST_FILE + 1)
        if data is None:
            raise UsageError(f"There is no file at {file}. Check the path.")
        return file.path, data
    try:
        with open(file.path, "rb") as stream:  # it may be a pipe
            return file.path, stream.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Check the path.") from None


def state_in(saved: Any) -> State:
    """Take a loader's state, or find one under any key of a checkpoint."""
    if isinstance(saved, Mapping) and not _is_state(saved):
        keys = [key for key, value in saved.items() if _is_state(value)]
        if len(keys) > 1:
            raise UsageError(
                f"There are several loader states, under {listing(map(str, keys))}. Give only one."
            )
        saved = saved[keys[0]] if keys else saved
    return decode_state(saved)


def _is_state(value: Any) -> bool:
    return isinstance(value, Mapping) and "order_version" in value


def stream_of(state: State, found: Mapping[str, Shards], options: Options) -> Stream:
    """Datasets are told by their content: first among `found`, then where the state saw them."""
    sources = {
        digest: found.get(digest) or _as_saved(path, digest, options)
        for digest, path in zip(state.data, state.paths, strict=True)
    }
    stream = Stream(
        sources, state.weights, state.settings, BatchOptions(batch_size=1), state.earlier
    )
    stream.position, stream.step = state.position, state.step
    return stream


def datasets_among(places: Iterable[Location], state: State, options: Options) -> dict[str, Shards]:
    """Open the datasets, and give them by digest. Each must be one that the run has read."""
    places = list(places)
    check_one_host([*map(str, places), *state.paths], options)
    found: dict[str, Shards] = {}
    for place in places:
        folder = open_folder(place, options)
        there = {digest_in_state(shards): shards for shards in find_datasets(folder).values()}
        if there.keys().isdisjoint(digest for leg in state.legs for digest in leg.data):
            raise TokenmillError(
                f"{folder} holds none of the state's datasets, which are {_names(state)} as they "
                "were then. A dataset that was rebuilt or appended to has another order, so name "
                "a copy of the old one."
            )
        found |= there
    return found


def _names(state: State) -> str:
    return ", ".join(map(without_secrets, state.paths))


def _as_saved(path: str, digest: str, options: Options) -> Shards:
    folder = open_folder(path, options)
    if not has_index(folder):
        raise TokenmillError(
            f"The state's dataset {folder} has no {INDEX}. If it has moved, {_WHERE}."
        )
    shards = Shards(folder)
    if digest_in_state(shards) != digest:
        raise TokenmillError(
            f"{folder} has changed since the state was saved, so it gives another order. Find a "
            f"copy of the old one, or build it from the inputs that it had then, and {_WHERE}."
        )
    return shards
