"""Find the mistakes of a dataset before those that it is made from are built."""

from dataclasses import replace
from pathlib import Path

from msgspec import structs

from tokenmill.pipelines.job import Job, plan_jobs
from tokenmill.pipelines.recipe import DatasetSettings, Recipe, outputs_of
from tokenmill.storage import Folder


def rehearsed(recipe: Recipe, name: str, root: Folder, scratch: Path) -> list[Job]:
    """Plan it with only its other sources, if it has any. The job is for checks, not to be run."""
    settings: DatasetSettings = recipe.datasets[name]
    built = {*recipe.datasets, *outputs_of(recipe.datasets)}
    sources = [
        structs.replace(s, enabled=False) if s.from_ in built else s for s in settings.sources
    ]
    if not any(source.enabled for source in sources):
        return []
    # These may rely on the sources that are left out.
    alone = structs.replace(
        settings, sources=sources, exclude=None, decontaminate=None, metadata=[]
    )
    return plan_jobs(replace(recipe, datasets={name: alone}, export=None), root, True, scratch)
