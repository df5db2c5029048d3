"""The base of the cleaning steps that judge a text by counts of its words and lines."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tokenmill.batch import Batch, drop_by_rule, row_numbers
from tokenmill.cells import TEXT, text_offsets
from tokenmill.curation.kernels import require_numba
from tokenmill.curation.step import CleaningStep
from tokenmill.errors import TokenmillError
from tokenmill.settings import Location
from tokenmill.storage import Options

MOST = 2**31 - 1  # The kernels hold places in a text in 32 bits.

# A limit of None switches its rule off.
Count = Annotated[int, msgspec.Meta(ge=0, le=MOST)]
Ratio = Annotated[float, msgspec.Meta(ge=0, le=MOST)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Limit(NamedTuple):
    """A measure of each row, and the range that it must lie in, which includes both ends."""

    values: NDArray[Any]
    least: float | None = None
    most: float | None = None


class Heuristic(CleaningStep, frozen=True):
    name: ClassVar[str]  # in a recipe, and at the start of each reason

    def loaded(self, folder: Location, storage: Options = None) -> Self:
        require_numba(f"The step {self.name}")
        return self

    @property
    def identity(self) -> object:
        default, own = msgspec.structs.asdict(type(self)()), msgspec.structs.asdict(self)
        return {key: value for key, value in own.items() if value != default[key]}

    def apply(self, batch: Batch) -> Batch:
        """Drop each row for the first rule that it breaks."""
        if not len(batch):
            return batch
        with np.errstate(invalid="ignore"):  # 0 / 0 is NaN, which breaks no limit.
            limits = self.limits(self.texts_of(batch))
        codes = np.zeros(len(batch), np.uint8)
        for code, (values, least, most) in reversed(list(enumerate(limits.values(), 1))):
            if least is not None:
                codes[values < least] = code
            if most is not None:
                codes[values > most] = code
        return drop_by_rule(batch, codes, [f"{self.name}.{rule}" for rule in limits])

    def limits(self, texts: pa.Array) -> Mapping[str, Limit]:
        """Measure the texts, and give each rule's limit by its name, in the order of checking."""
        raise NotImplementedError

    def texts_of(self, batch: Batch) -> pa.Array:
        """The rules see a Windows line end as a newline, or they would drop all such text."""
        texts = batch.rows["text"] if "text" in batch.rows.schema.names else None
        if texts is None or texts.type not in (pa.string(), TEXT, pa.null()):
            raise TokenmillError(
                f"{batch.origin.spans[0].name}: {self.name} needs strings in the column 'text'. "
                "Format makes that column from plain text, and the steps after it must keep it."
            )
        texts = texts.cast(TEXT)
        sizes = np.diff(text_offsets(texts))
        if sizes.max() >= MOST:
            raise TokenmillError(
                f"{batch.origin.locate(int(row_numbers(batch)[sizes.argmax()]))}: {self.name} "
                "takes texts under 2 GB. Lower max_document_bytes, or cut the text up."
            )
        # Looking for a return is many times faster than replacing nothing.
        has_returns = ord("\r") in np.frombuffer(texts.buffers()[2] or b"", np.uint8)
        return pc.replace_substring(texts, "\r\n", "\n") if has_returns else texts
