"""The cleaning step that keeps texts by their language."""

import re
import unicodedata
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated, cast

import numpy as np
import pyarrow as pa
from msgspec import Meta

from tokenmill.batch import Batch, with_counted_notice
from tokenmill.cells import TEXT
from tokenmill.curation.classifier import Score
from tokenmill.curation.models import DECIMALS, LABEL_PREFIX, Model, check_known, open_model
from tokenmill.curation.step import CleaningStep, with_metadata
from tokenmill.installing import missing_extra
from tokenmill.settings import Location, Text
from tokenmill.sources.crawls import check_resiliparse_release, resiliparse_release
from tokenmill.storage import Options

ALL, UNKNOWN = "all", "unknown"
_MODEL_MIN_SCORE = 0.65  # FineWeb's
_FEWEST_LETTERS = 30  # Below this, resiliparse is mostly wrong, and it takes no text for English.
_SURE_LETTERS = 150
_FARTHEST = 1200  # resiliparse documents that a greater distance is usually a false result.
_HALVING_LEAD = 10  # Measured on paragraphs, each further lead of this size halves its errors.
_UNTOLD = (
    "The step language dropped text that is too short to tell, or like no language that it knows. "
    f"To keep such text, add {UNKNOWN} to keep."
)
_GUESSED = (
    f"The step language judged text of under {_SURE_LETTERS} letters, on which its built-in "
    "detector is often wrong. For short texts, give it a fastText model."
)

_Code = Text | bool  # YAML reads Norwegian's `no` as false.


class Language(CleaningStep, frozen=True):
    """Keep texts in some languages, as resiliparse's detector or a fastText model tells them."""

    keep: _Code | Annotated[list[_Code], Meta(min_length=1)]
    min_score: Score | None = None
    model: Text | None = None

    @property
    def provides(self) -> tuple[str, ...]:
        return "language", "language_score"

    def loaded(self, folder: Location, storage: Options = None) -> "_Loaded":
        given = self.keep if isinstance(self.keep, list) else [self.keep]
        codes = {"no" if code is False else str(code).removeprefix(LABEL_PREFIX) for code in given}
        model = open_model(self.model, folder, storage) if self.model else None
        detector = model.digest if model else _built_in_release()
        known = model.labels if model else _built_in_languages()
        owner = f"language: the {'model' if model else 'built-in detector'}"
        check_known(sorted(codes - {ALL, UNKNOWN}), known, owner, "language")
        usual = _MODEL_MIN_SCORE if model and ALL not in codes else 0.0
        least = usual if self.min_score is None else self.min_score
        return _Loaded(model, detector, frozenset(codes), least)


@dataclass(frozen=True)
class _Loaded:
    model: Model | None
    detector: str  # the model's digest, or the release of resiliparse
    codes: frozenset[str]
    min_score: float

    @property
    def identity(self) -> object:
        return [self.detector, sorted(self.codes), self.min_score]

    def apply(self, batch: Batch) -> Batch:
        if not self.model:
            check_resiliparse_release(self.detector)
        texts = [text or "" for text in batch.values("text")]
        found = [_predict(self.model, text) if self.model else _detect(text) for text in texts]
        keep = [self._keeps(*each) for each in found]
        untold = [row for row, (code, _) in enumerate(found) if code == UNKNOWN]
        if untold and not keep[untold[0]]:
            batch = with_counted_notice(batch, _UNTOLD, untold)
        if not self.model:
            told = (row for row, (code, _) in enumerate(found) if code != UNKNOWN)
            if guessed := [row for row in told if not _has_letters(texts[row], _SURE_LETTERS)]:
                batch = with_counted_notice(batch, _GUESSED, guessed)
        batch = with_metadata(batch, "language", pa.array([code for code, _ in found], TEXT))
        scores = np.array([score for _, score in found], np.float64)
        return with_metadata(batch, "language_score", scores).filter(keep, "language")

    def _keeps(self, code: str, score: float) -> bool:
        if code == UNKNOWN and UNKNOWN in self.codes:
            return True
        return score >= self.min_score and (ALL in self.codes or code in self.codes)


def _predict(model: Model, text: str) -> tuple[str, float]:
    """Given no letters, a model would name the language that it saw most."""
    best = model.predict(text, 1) if _has_letters(text, 1) else {}
    return next(iter(best.items()), (UNKNOWN, 0.0))


def _detect(text: str) -> tuple[str, float]:
    """resiliparse gives distances, not probabilities. The score grows with the best one's lead."""
    from resiliparse.parse.lang import detect_fast

    if not _has_letters(text, _FEWEST_LETTERS):
        return UNKNOWN, 0.0
    # Its profiles are of composed text in lower case. It takes English in capitals for Chinese.
    text = unicodedata.normalize("NFC", text).lower()
    found = cast(list[tuple[str, int]], detect_fast(text, cutoff=1 << 30, n_results=2))
    (code, nearest), (_, second) = found
    if nearest > _FARTHEST:
        return UNKNOWN, 0.0
    return code, round(1 - 0.5 ** ((second - nearest) / _HALVING_LEAD), DECIMALS)


def _has_letters(text: str, count: int) -> bool:
    return re.match(rf"(?:[\W\d_]*+[^\W\d_]){{{count}}}", text) is not None


def _built_in_release() -> str:
    """The detector's profiles are part of the package, so its release stands for them."""
    if find_spec("resiliparse") is None:
        raise missing_extra("language", "curate")
    return resiliparse_release()


def _built_in_languages() -> list[str]:
    from resiliparse.parse.lang import supported_langs

    return supported_langs()
