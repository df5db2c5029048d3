"""fastText models: find one, know it by its content, and load it once in each worker."""

import hashlib
import mmap
import os
import re
import shutil
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenmill.curation.fasttext_format import ModelFormatError, read_labels
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.hashing import fingerprint
from tokenmill.installing import missing_extra
from tokenmill.settings import Location, located
from tokenmill.storage import FileInfo, Folder, Options, Place, open_folder
from tokenmill.storage.base import without_secrets
from tokenmill.storage.local import writing
from tokenmill.storage.temporary import TemporaryFolder
from tokenmill.wording import excerpt, listing, suggestion

MOST_CARRIED_BYTES = 2 << 20  # A model up to this size travels in the job's graph.
DECIMALS = 4  # of a score. Its last digits may differ between processors.
LABEL_PREFIX = "__label__"
_ENDINGS = (".bin", ".ftz")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")
_MODELS_KEPT = 8
_loading = threading.Lock()  # A cluster's worker runs many threads.


@dataclass(frozen=True)
class Model:
    """A small model carries its `content`. Workers fetch a large one from its `origin`."""

    digest: str
    labels: tuple[str, ...] = field(compare=False)  # without their prefix
    content: bytes | None = field(compare=False, repr=False)
    origin: tuple[Place, FileInfo] | None = field(compare=False, repr=False)

    def predict(self, text: str, most: int) -> dict[str, float]:
        """Give the likeliest labels with their probabilities, best first. -1 asks for all."""
        with _loading:
            loaded = _load(self)
        # fastText would stop reading at a line's end, and also where the text spells its sign.
        line = text.replace("\n", " ").replace("</s>", " ")
        labels, scores = loaded.predict(line, most, 0.0, "replace")
        return {
            label.removeprefix(LABEL_PREFIX): round(min(score, 1.0), DECIMALS)
            for label, score in zip(labels, scores, strict=True)
        }


def open_model(location: str, folder: Location, storage: Options) -> Model:
    """Fetch and check a file, a URL or a hub id, before any work."""
    if find_spec("fasttext") is None:
        raise missing_extra("A fastText model", "curate")
    address = model_address(location, folder)
    is_on_hub = address.startswith("hf://")
    place, file = _find(_cached(address) if is_on_hub and _is_offline() else address, storage)
    path = _on_disk(place, file)
    if is_on_hub and not place.is_local:
        with suppress(TokenmillError):  # A cache that cannot be written still serves online.
            _cache().write(f"{fingerprint(address)}.latest", path.name.encode())
    status = path.stat()
    try:
        digest, labels, content = _examine(path, status.st_size, status.st_ctime_ns)
    except ModelFormatError as error:
        raise UsageError(f"The model {file.path} cannot be used: {error}.") from None
    except OSError as error:
        raise UsageError(f"Cannot read the model {file.path}: {error.strerror}.") from None
    # A step's settings travel with the job, and so does any key in this URL.
    is_self_contained = content and without_secrets(address) == address
    return Model(digest, labels, content, None if is_self_contained else (place, file))


def places_of(steps: Iterable[object]) -> dict[Place, str]:
    """Give the places of these loaded steps' models that are large, or have a key in their URL."""
    used = (getattr(step, "model", None) for step in steps)
    origins = (each.origin for each in used if isinstance(each, Model) and each.origin)
    return {place: file.path for place, file in origins}


def check_known(names: Iterable[str], known: Iterable[str], owner: str, noun: str) -> None:
    """Refuse a label that no text can get, since every row would be dropped."""
    known = list(known)
    for name in (name for name in names if name not in known):
        longer = [each for each in known if each.startswith(name)]  # such as eng_Latn for en
        raise UsageError(
            f"{owner} has no {noun} {excerpt(name)}."
            f"{suggestion(name, known) or (longer and f' Did you mean {longer[0]!r}?') or ''} "
            f"It has {listing(known)}."
        )


def model_address(location: str, folder: Location) -> str:
    """Give the path or the URL that a recipe's `model` stands for."""
    path = located(folder, location)
    is_hub_id = _HUB_ID.fullmatch(location) and not location.endswith(_ENDINGS)
    return f"hf://{location}" if is_hub_id and not os.path.exists(path) else path


def _is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def _cached(url: str) -> str:
    """Find what a URL of the hub gave last, in our own cache or in that of the hub's client."""
    from tokenmill.storage.hub import cached_path

    name = _cache().read(f"{fingerprint(url)}.latest")
    ours = name and _cache().file(name.decode(errors="replace"))
    for path in (each for each in (ours, cached_path(url)) if each and os.path.exists(each)):
        return path
    raise UsageError(
        f"The model {url} is not in this machine's cache. Run once without HF_HUB_OFFLINE, or "
        "give the model's file."
    )


def _cache() -> Folder:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return open_folder(Path(home, "tokenmill", "models"))


def _find(path: str, storage: Options) -> tuple[Place, FileInfo]:
    found = open_folder(path, storage)
    if file := found.place.info(found.path):
        return found.place, file
    files = [each for each in found.place.walk(found.path, 1) if each.path.endswith(_ENDINGS)]
    files = [each for each in files if each.path.endswith("/model.bin")] or files
    if len(files) > 1:
        names = listing(each.path.rpartition("/")[2] for each in files)
        raise UsageError(
            f"{found.path} holds the models {names}. Name one, as in {min(files).path}."
        )
    if not files:
        raise UsageError(
            f"There is no model at {without_secrets(path)}. Give a fastText file, its URL, or a "
            "hub id such as facebook/fasttext-language-identification."
        )
    return found.place, files[0]


def _on_disk(place: Place, file: FileInfo) -> Path:
    """Download a remote file once on each machine, into the user's cache."""
    if place.is_local:
        return Path(file.path)
    cache, name = _cache(), fingerprint(*file)
    path = Path(cache.file(f"{name}.bin"))
    with cache.lock(f"{name}.lock", wait=True):
        if cache.sizes().get(path.name) != file.size:
            with writing(path) as copy, place.open(file) as stream:
                shutil.copyfileobj(stream, copy, 1 << 20)
            cache.sync([path.name])
    return path


@lru_cache(_MODELS_KEPT)
def _examine(path: Path, size: int, _changed: int) -> tuple[str, tuple[str, ...], bytes | None]:
    """Each source of each dataset asks for the model, which may be gigabytes."""
    if size <= MOST_CARRIED_BYTES:
        labels = read_labels(content := path.read_bytes())
    else:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            labels, content = read_labels(data), None
    return _digest(path), tuple(label.removeprefix(LABEL_PREFIX) for label in labels), content


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(_MODELS_KEPT)
def _load(model: Model) -> Any:
    import fasttext

    if model.content or model.origin is None:
        with TemporaryFolder() as folder:  # fastText reads only files.
            (copy := Path(folder, "model.bin")).write_bytes(model.content or b"")
            return fasttext.load_model(str(copy))
    place, file = model.origin
    if not (path := _on_disk(place, file)).is_file():
        raise TokenmillError(
            f"A worker finds no model at {file.path}. Mount it there on every worker, or give a "
            "URL or a hub id."
        )
    if _digest(path) != model.digest:
        remedy = "Run the command again." if place.is_local else f"Delete {path} on the worker."
        raise TokenmillError(f"The model {file.path} has changed since the job began. {remedy}")
    return fasttext.load_model(str(path))
