"""The base of the steps that a recipe lists under `clean`."""

from typing import Any, ClassVar, Protocol

from tokenmill.batch import METADATA, Batch
from tokenmill.settings import Location, Settings
from tokenmill.storage import Options
from tokenmill.trail import off_default


class Identified(Protocol):
    @property
    def identity(self) -> object: ...

    def apply(self, batch: Batch) -> Batch: ...


class CleaningStep(Settings, frozen=True):
    """A subclass's fields are its keys in a recipe, and its docstring goes into the schema."""

    needs_text: ClassVar[bool] = True  # If so, other kinds of example are refused before any work.
    needs_words: ClassVar[bool] = False  # If so, kinds without any text, such as ids, are refused.

    @property
    def provides(self) -> tuple[str, ...]:
        """List the names under which it can store scores in a document's metadata."""
        return ()

    def loaded(self, folder: Location, storage: Options = None) -> Identified:
        """Fetch whatever the settings name, before any work. Relative paths start at `folder`."""
        return self

    @property
    def identity(self) -> object:
        """Give the settings as plain values. A later one joins only when not at its default."""
        raise NotImplementedError

    @property
    def written(self) -> dict[str, object]:
        """Give the settings that the dataset records. They must not say where a file lay."""
        given = off_default(self)
        return given | {"model": "custom"} if "model" in given else given

    def apply(self, batch: Batch) -> Batch:
        raise NotImplementedError


def with_metadata(batch: Batch, name: str, values: Any) -> Batch:
    """Store a score, if the user has listed its name under `metadata`."""
    is_wanted = METADATA + name in batch.rows.schema.names
    return batch.with_column(METADATA + name, values) if is_wanted else batch
