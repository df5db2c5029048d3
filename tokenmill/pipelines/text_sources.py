"""Sources whose `path` is text that the same recipe stores, and that must be built first."""

from tokenmill.pipelines.recipe import Recipe, Source
from tokenmill.settings import listed, located
from tokenmill.storage import Folder


def text_behind(recipe: Recipe, name: str, source: Source, root: Folder) -> set[str]:
    """Name the other datasets of text in whose folders a source of the dataset `name` lies."""
    paths = (located(recipe.folder, path) for path in listed(source.path) if source.enabled)
    places = [f"{path if '://' in path else root.place.normalize(path)}/" for path in paths]
    return {
        other
        for other, settings in recipe.datasets.items()
        if other != name and settings.store != "tokens"
        if any(place.startswith(root.file("" if other == "." else f"{other}/")) for place in places)
    }


def text_read_by(recipe: Recipe, name: str, root: Folder) -> set[str]:
    sources = recipe.datasets[name].sources
    return {other for source in sources for other in text_behind(recipe, name, source, root)}
