"""The files of a tokenizer: in a folder, beside a `tokenizer.json`, or on the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any, Protocol

from tokenmill.errors import UsageError

DEFINITION = "tokenizer.json"
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\S+))?")


class Repository(Protocol):
    def read(self, name: str) -> bytes | None: ...


def open_repository(location: str) -> Repository:
    path = Path(location).expanduser()
    if path.is_dir():
        return _LocalRepository(path / DEFINITION)
    if path.is_file():
        return _LocalRepository(path)
    hub_id = _HUB_ID.fullmatch(location)
    if not hub_id or location.endswith(".json"):
        raise UsageError(
            f"There is no tokenizer at {location}. Give a hub id such as openai-community/gpt2, "
            f"a folder, or a {DEFINITION}."
        )
    return _HubRepository(hub_id["repo"], hub_id["revision"])


def read_settings(repository: Repository, name: str) -> dict[str, Any]:
    """A JSON file of the repository; empty if it has none."""
    data = repository.read(name)
    try:
        return {} if data is None else dict(json.loads(data))
    except (ValueError, TypeError) as error:
        raise UsageError(f"The tokenizer's {name} is not a JSON object: {error}.") from None


class _LocalRepository:
    def __init__(self, definition: Path) -> None:
        self._definition = definition

    def read(self, name: str) -> bytes | None:
        path = self._definition if name == DEFINITION else self._definition.parent / name
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


class _HubRepository:
    def __init__(self, repo: str, revision: str | None) -> None:
        self._repo, self._revision = repo, revision
        self._reached = False

    def read(self, name: str) -> bytes | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self._repo, name, revision=self._revision))
        except (OSError, ValueError, errors.EntryNotFoundError) as error:
            if self._reached and _means_absent(error):
                return None
            reason = str(error).strip().splitlines()[0]
            raise UsageError(
                f"Cannot get {name} of {self._repo!r}, which is not a local path, from the hub "
                f"({reason}). Check the name and the network. A gated model needs HF_TOKEN."
            ) from None
        # All files come from one commit, and the cache then answers without the network.
        self._revision, self._reached = path.parent.name, True
        return path.read_bytes()


def _means_absent(error: Exception) -> bool:
    """A server that fails is not a file that is missing: that could change the EOS token."""
    from huggingface_hub import errors

    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    refused = response is not None and response.status_code >= 429
    return isinstance(error, errors.EntryNotFoundError) and not refused
