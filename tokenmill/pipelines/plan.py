"""Pin a recipe's tokenizer and files, and find every mistake that needs no work. Writes nothing."""

import os
from dataclasses import dataclass

from tokenmill.encoding.encoder import Encoder
from tokenmill.encoding.examples import Rule, TextRule
from tokenmill.encoding.tokenizer import Tokenizer, load_tokenizer
from tokenmill.errors import UsageError
from tokenmill.hashing import fingerprint
from tokenmill.pipelines.recipe import DatasetSettings, Recipe
from tokenmill.shards.commit import Goal
from tokenmill.shards.index import FORMAT_VERSION
from tokenmill.shards.workspace import Build, Workspace
from tokenmill.shards.write import batch_bytes_for
from tokenmill.sources.files import find_files
from tokenmill.sources.segment import ReadRules
from tokenmill.sources.units import Unit, plan_units
from tokenmill.storage import Folder, open_folder

# Raise this whenever the same input and settings would give other bytes, so receipts expire.
_WRITER_REVISION = 1


@dataclass(frozen=True)
class DatasetPlan:
    name: str
    units: list[Unit]
    rules: dict[int, Rule]  # by source
    encoder: Encoder
    splits: list[str]
    goal: Goal

    @property
    def workspace(self) -> Workspace:
        return self.goal.workspace


def plan_recipe(
    recipe: Recipe, output: str | os.PathLike[str] | None, overwrite: bool
) -> list[DatasetPlan]:
    output = output or (recipe.output and _located(recipe, recipe.output))
    if not output:
        raise UsageError("There is no output. Set output in the recipe, or pass --output.")
    root = open_folder(output, recipe.storage)
    tokenizer = None
    if recipe.tokenizer is not None:
        beside = _located(recipe, recipe.tokenizer)
        tokenizer = load_tokenizer(
            beside if os.path.exists(beside) else os.fspath(recipe.tokenizer)
        )
    return [
        _plan_dataset(
            recipe, name, settings, tokenizer, root if name == "." else root / name, overwrite
        )
        for name, settings in recipe.datasets.items()
    ]


def _plan_dataset(
    recipe: Recipe,
    name: str,
    settings: DatasetSettings,
    tokenizer: Tokenizer | None,
    output: Folder,
    overwrite: bool,
) -> DatasetPlan:
    encoder = Encoder.create(tokenizer, settings.bos, settings.eos, settings.dtype)
    shared = {
        "the tokenizer": tokenizer.fingerprint if tokenizer else "",
        "dtype": encoder.content.dtype,
        "chunk_tokens": str(settings.chunk_tokens),
        "invalid_text": settings.invalid_text,
        "the way that tokenmill writes": f"{FORMAT_VERSION}.{_WRITER_REVISION}",
    }
    recorded, rules, units = dict(shared), {}, []
    for number, source in enumerate(settings.sources):
        rule = rules[number] = source.rule()
        delimiters = encoder.delimiters(by_default=isinstance(rule, TextRule))
        own = {
            f"the rules of source {number + 1}": fingerprint(rule),
            f"bos or eos of source {number + 1}": fingerprint(delimiters),
        }
        recorded |= own
        reading = ReadRules(
            batch_bytes_for(settings.chunk_tokens),
            rule.columns,
            settings.max_bad_rows,
            settings.invalid_text,
        )
        files = find_files(
            [_located(recipe, path) for path in source.paths], source.storage or recipe.storage
        )
        units += plan_units(files, reading, number, fingerprint(shared, own, encoder.content))
    build = Build(
        settings=recorded,
        files=[(unit.source, file.name) for unit in units for file in unit.files],
        plan=fingerprint([unit.fingerprint for unit in units], settings.max_bad_rows),
    )
    goal = Goal(Workspace(output), settings.chunk_tokens, overwrite, settings.max_bad_rows, build)
    return DatasetPlan(name, units, rules, encoder, [""], goal)


def _located(recipe: Recipe, path: str | os.PathLike[str]) -> str:
    path = os.fspath(path)
    return path if "://" in path else os.path.join(recipe.folder, os.path.expanduser(path))
