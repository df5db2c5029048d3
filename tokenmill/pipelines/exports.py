"""The export that a recipe asks for."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from tokenmill.errors import UsageError
from tokenmill.pipelines.job import Job
from tokenmill.pipelines.recipe import Export, Recipe, output_name, outputs_of
from tokenmill.shards.dataset import Shards
from tokenmill.shards.export import check_exportable, export
from tokenmill.storage import Folder


def check_export(recipe: Recipe, jobs: Sequence[Job], root: Folder) -> None:
    if recipe.export is None:
        return
    if "://" in _folder(recipe.export, root):
        raise UsageError("An export goes to a local folder. Give export an absolute output.")
    by_name = {output_name(job.name, split): job for job in jobs for split in job.splits}
    for name in _names(recipe, recipe.export, list(by_name)).values():
        encoding, pack = by_name[name].encoding, by_name[name].settings.pack
        length = pack.length if pack else None
        content = msgspec.structs.replace(
            encoding.encoder.content, kind=encoding.stored_as, pack_length=length
        )
        check_exportable(recipe.export.format, content, name, by_name[name].settings.keep)


def run_export(
    recipe: Recipe, built: Mapping[str, Shards], root: Folder, overwrite: bool
) -> list[Path]:
    wanted: Export | None = recipe.export
    if wanted is None:
        return []
    datasets = {file: built[name] for file, name in _names(recipe, wanted, list(built)).items()}
    return export(datasets, wanted.format, _folder(wanted, root), wanted.unshifted_mask, overwrite)


def _folder(wanted: Export, root: Folder) -> str:
    """Resolve it within the output, so that `--output` moves it too."""
    return os.path.join(root.path, os.path.expanduser(wanted.output))


def _names(recipe: Recipe, wanted: Export, built: list[str]) -> dict[str, str]:
    """Give the datasets to export, by the names of their files. By default, text is left out."""
    owners, given = outputs_of(recipe.datasets), wanted.datasets
    of_tokens = [name for name in built if recipe.datasets[owners[name][0]].store == "tokens"]
    chosen = list(given.values()) if isinstance(given, dict) else given or of_tokens or built
    for name in (name for name in chosen if name in built and name not in of_tokens):
        raise UsageError(f"export: {name} is stored as text, and only tokens can be exported.")
    if isinstance(given, dict):
        return given
    short = {name.rpartition("/")[2].strip(".") or "dataset": name for name in chosen}
    return short if len(short) == len(chosen) else {n.replace("/", "-"): n for n in chosen}
