"""Resolve a Hugging Face dataset to its data files.

The repository is listed once, at one commit. `datasets` then picks the files of each config and
split from a local skeleton of that listing: empty files and the dataset card. So its rules apply,
a hundred configs cost no further request, and a loader script is never there to be run.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import quote

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.sources.files import InputFile, find_files
from tokenmill.storage import Folder, Options, open_folder
from tokenmill.wording import listing, suggestion

_CARDS = ("README.md", ".huggingface.yaml")
_CONVERSION = "refs/convert/parquet"


@dataclass(frozen=True)
class Selection:
    """Configs may be patterns. No config means the default one, and no split means `train`."""

    configs: Sequence[str] = ()
    data_dirs: Sequence[str] = ()
    splits: Sequence[str] = ("train",)


class _NoDataError(UsageError):
    pass


def find_hub_files(
    repo: str, revision: str | None, selection: Selection, options: Options
) -> tuple[list[InputFile], str]:
    """The files, and `repo@commit`."""
    root = _open(repo, revision, options)
    files = _listed(root)
    script = f"{repo.rpartition('/')[2]}.py"
    try:
        names = (
            _converted(files, selection)
            if revision == _CONVERSION
            else _resolved(root, files, selection, script in files)
        )
    except _NoDataError as error:
        if script not in files:
            raise UsageError(f"{repo}: {error}") from None
        try:
            if revision or selection.data_dirs:
                raise _NoDataError("It has no data_dir, and no revision but the latest.")
            return find_hub_files(repo, _CONVERSION, selection, options)
        except TokenmillError as further:
            raise UsageError(
                f"{repo} is built by the loader script {script}, which tokenmill never runs. "
                f"Its own files do not serve: {error} Nor does the hub's Parquet conversion: "
                f"{further} Name its data files with path: hf://datasets/{repo}/<glob>, or run the "
                "script with an older datasets release and use what save_to_disk writes."
            ) from None
    return [files[name] for name in sorted(names)], root.path.removeprefix("hf://datasets/")


def find_folder_files(folder: str, selection: Selection) -> list[InputFile]:
    """A dataset's repository on disk, or what `save_to_disk` wrote."""
    root = open_folder(folder)
    files = _listed(root)
    if "state.json" in files:
        return find_files([root.path])
    if "dataset_dict.json" in files:
        _check_known("split", selection.splits, {n.partition("/")[0] for n in files if "/" in n})
        return find_files([root.file(split) for split in selection.splits])
    return [files[name] for name in sorted(_resolved(root, files, selection))]


def _open(repo: str, revision: str | None, options: Options) -> Folder:
    if repo.count("/") != 1:
        raise UsageError(f"hub: {repo!r} is neither a folder nor a dataset id such as owner/name.")
    return open_folder(f"hf://datasets/{repo}@{quote(revision or 'main', safe='')}", options)


def _listed(root: Folder) -> dict[str, InputFile]:
    named = ((info.path[len(root.path) + 1 :], info) for info in root.place.walk(root.path))
    return {
        name: InputFile(name, info, root.place)
        for name, info in named
        if not {"", ".."} & set(name.split("/"))
    }


def _resolved(
    root: Folder, files: dict[str, InputFile], selection: Selection, has_script: bool = False
) -> set[str]:
    import datasets

    found: set[str] = set()
    with _skeleton(root, files) as (skeleton, cache):

        def builder(config: str | None, data_dir: str | None) -> "datasets.DatasetBuilder":
            try:
                return datasets.load_dataset_builder(skeleton, config, data_dir, cache_dir=cache)
            except Exception as error:  # datasets raises many kinds, the card's parser still more
                reason = str(error).replace(skeleton, "the dataset").split("\nExample of")[0]
                raise _NoDataError(f"{' '.join(reason.split()).rstrip('.')}.") from None

        data_dirs: Sequence[str | None] = selection.data_dirs or (None,)
        configs: Sequence[str | None] = [None]
        if selection.configs:
            configs = _matching(selection.configs, _config_names(skeleton, has_script))
        for config in configs:
            for data_dir in data_dirs:
                by_split = builder(config, data_dir).config.data_files or {}
                _check_known("split", selection.splits, set(map(str, by_split)))
                paths = (path for split in selection.splits for path in by_split[split])
                found.update(os.path.relpath(path, skeleton) for path in paths)
    if outside := found - files.keys():
        raise UsageError(f"The dataset's card names files outside it: {listing(outside)}.")
    return found


def _config_names(skeleton: str, has_script: bool) -> set[str]:
    """A script defines configs that its card does not list."""
    from huggingface_hub import DatasetCard

    card = Path(skeleton, "README.md")
    configs = DatasetCard.load(card).data.get("configs") if card.exists() else None
    return {str(config["config_name"]) for config in configs or []} or (
        set() if has_script else {"default"}
    )


@contextmanager
def _skeleton(root: Folder, files: dict[str, InputFile]) -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as scratch:
        skeleton = Path(scratch).resolve() / "dataset"
        skeleton.mkdir()
        for name in files:
            if not name.endswith((".py", ".zip")) and name != "dataset_infos.json":
                (skeleton / name).parent.mkdir(parents=True, exist_ok=True)
                (skeleton / name).write_bytes((root.read(name) or b"") if name in _CARDS else b"")
        yield str(skeleton), f"{scratch}/cache"


def _converted(files: dict[str, InputFile], selection: Selection) -> set[str]:
    """The hub keeps its conversion as `<config>/<split>/<number>.parquet`."""
    parts = [
        name.split("/") for name in files if name.endswith(".parquet") and name.count("/") == 2
    ]
    known = {config for config, _, _ in parts}
    found: set[str] = set()
    for config in _matching(
        selection.configs or (known if len(known) == 1 else ["default"]), known
    ):
        splits = {split for each, split, _ in parts if each == config}
        if partial := {f"partial-{split}" for split in selection.splits} & splits:
            raise _NoDataError(f"Only the start of {config} was converted ({listing(partial)}).")
        _check_known("split", selection.splits, {s.partition("-part")[0] for s in splits})
        found.update(
            "/".join(each)
            for each in parts
            if each[0] == config and each[1].partition("-part")[0] in selection.splits
        )
    return found


def _matching(patterns: Sequence[str] | set[str], known: set[str]) -> list[str]:
    found = {each: [name for name in known if fnmatchcase(name, each)] for each in patterns}
    _check_known("config", [each for each, names in found.items() if not names], known)
    return sorted({name for names in found.values() for name in names})


def _check_known(kind: str, wanted: Sequence[str], known: set[str]) -> None:
    for name in wanted:
        if name not in known:
            raise _NoDataError(
                f"There is no {kind} {name!r}.{suggestion(name, known)} "
                f"The {kind}s are {listing(known)}."
            )
