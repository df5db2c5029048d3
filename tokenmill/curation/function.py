"""The cleaning step that is a function of the user's own."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tokenmill.batch import Batch
from tokenmill.curation.step import CleaningStep
from tokenmill.errors import TokenmillError
from tokenmill.settings import Location
from tokenmill.sources.functions import FunctionError, UserFunction, load_function
from tokenmill.storage import Options
from tokenmill.wording import excerpt


class Function(CleaningStep, frozen=True):
    """Call `file.py:name` or `package.module:name` with each batch, and keep what it returns."""

    call: Any

    needs_text: ClassVar[bool] = False

    @property
    def written(self) -> dict[str, object]:
        is_named = isinstance(self.call, str)
        name = getattr(self.call, "__name__", type(self.call).__name__)
        return {"call": self.call.rpartition(":")[2] if is_named else name}

    def loaded(self, folder: Location, storage: Options = None) -> "_Loaded":
        return _Loaded(load_function(self.call, folder, key="function"))


@dataclass(frozen=True)
class _Loaded:
    function: UserFunction

    @property
    def identity(self) -> object:
        return self.function.exact_digest

    def apply(self, batch: Batch) -> Batch:
        place = f"The batch that starts with {batch.origin.spans[0].name}"
        try:
            cleaned = self.function.call_with(batch)
        except FunctionError as error:
            raise TokenmillError(f"{place}: {error}. Fix the function.") from None
        if not isinstance(cleaned, Batch) or cleaned.key != batch.key:
            raise TokenmillError(
                f"{place}: {self.function.name} gave {excerpt(cleaned)}. It must return the batch "
                "that it is given, changed with Batch.filter and Batch.with_column."
            )
        return cleaned
