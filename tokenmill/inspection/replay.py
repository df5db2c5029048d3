"""Make a source's row into the text that a step saw, by applying the earlier steps again.

Only tokenmill's own steps are applied, with the settings that the dataset records.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tokenmill.batch import Batch
from tokenmill.curation.cleaning import STEPS, Cleaner
from tokenmill.errors import TokenmillError
from tokenmill.examples.formatting import Formatter
from tokenmill.inspection.reasons import OPEN_STEPS
from tokenmill.shards.inputs import StepRecord

_Edit = Callable[[Batch], Batch]


class Replay:
    """The steps that may have changed a row before the one named `step` dropped it."""

    def __init__(self, steps: Sequence[StepRecord], step: str, reason: str | None) -> None:
        own = [at for at, each in enumerate(steps) if each.name == step]
        own = [at for at in own if reason in steps[at].dropped] or own or [0]
        earlier = list(steps[: own[0]])
        if step == "url_filter":  # It reads no text, and HTML would tell a reader little.
            earlier += [each for each in steps[own[0] :] if each.name == "extract_html"]
        self._edits = [(_name(each), _edit_of(each)) for each in earlier if _may_edit(each)]
        # Where a step runs twice, the record does not say which of the two dropped a row.
        self._edits += [(each.name, None) for each in steps[own[0] : own[-1]] if _may_edit(each)]

    def text(self, batch: Batch | None) -> tuple[str | None, list[str]]:
        """Give the text of a batch's only row, if that is plain text, and the steps left out."""
        not_applied = []
        for name, edit in self._edits:
            edited = None
            if batch and edit and (batch.kind or name == "format"):
                with suppress(TokenmillError):  # A step that was left out may have fed this one.
                    edited = edit(batch)
            if edited:
                batch = edited
            elif name != "format":
                not_applied.append(name)
        return batch.values("text")[0] if batch and batch.kind else None, not_applied


def _name(step: StepRecord) -> str:
    return "map" if step.name == "read" else step.name


def _may_edit(step: StepRecord) -> bool:
    if step.name in STEPS and STEPS[step.name].edits_text:
        return True
    return step.name in ("format", *OPEN_STEPS) or (step.name == "read" and "map" in step.settings)


def _edit_of(step: StepRecord) -> _Edit | None:
    """Give None for the user's code, and for a step that lacks its package or its file."""
    if step.name == "format":
        return partial(_formatted, step.settings) if "text" in step.settings else None
    if step.name in STEPS and STEPS[step.name].edits_text:
        with suppress(TokenmillError):
            return Cleaner.create([{step.name: step.settings}], ".").apply
    return None


def _formatted(settings: Mapping[str, Any], batch: Batch) -> Batch:
    given = {
        key: settings[key] for key in settings.keys() & {"text", "join_lists", "special_tokens"}
    }
    return Formatter.create(as_json=True, **given).apply(batch)
