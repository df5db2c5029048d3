"""One function for each command. Each imports only what it needs."""

import json
from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.wording import counted, printable

if TYPE_CHECKING:
    from tokenmill.pipelines.recipe import Recipe

_DATASET_OPTIONS = ("bos", "eos", "dtype", "chunk_tokens", "max_bad_rows", "invalid_text")


def demo(arguments: Namespace) -> None:
    from tokenmill.cli.demo import run_demo

    run_demo(arguments.output)


def tokenize(arguments: Namespace) -> None:
    _build(_recipe_of_options, arguments)


def _recipe_of_options(arguments: Namespace) -> "Recipe":
    from tokenmill.pipelines.recipe import Recipe

    given = vars(arguments)
    source = {"path": arguments.inputs, "text": arguments.text, "input_ids": arguments.input_ids}
    settings = {name: given[name] for name in _DATASET_OPTIONS if given[name] is not None}
    try:
        datasets = {".": {"sources": [source], **settings}}
        return Recipe(tokenizer=arguments.tokenizer, datasets=datasets)
    except UsageError as error:  # the user wrote no recipe, so places in one mean nothing
        message = str(error).removeprefix("datasets...").removeprefix("sources[0]: ")
        raise UsageError(message) from None


def run(arguments: Namespace) -> None:
    _build(_recipe_of_file, arguments)


def _recipe_of_file(arguments: Namespace) -> "Recipe":
    from tokenmill.pipelines.recipe import Recipe

    return Recipe.load(arguments.recipe)


def inspect(arguments: Namespace) -> None:
    from tokenmill.shards.dataset import Shards
    from tokenmill.shards.summary import report, summarize
    from tokenmill.storage import open_folder

    summary = summarize(Shards(open_folder(arguments.dataset)))
    print(json.dumps(summary, indent=2) if arguments.json else printable(report(summary)))


def verify(arguments: Namespace) -> None:
    from tokenmill.shards.dataset import Shards
    from tokenmill.shards.verify import find_damage
    from tokenmill.storage import open_folder

    shards = Shards(open_folder(arguments.dataset))
    if damage := list(find_damage(shards)):
        raise TokenmillError("\nerror: ".join(damage))
    checked = "checksums match" if shards.index.tokenmill else "sizes match; it has no checksums"
    amounts = f"{counted(shards.tokens, 'token')} in {counted(len(shards.index.chunks), 'chunk')}"
    print(printable(f"{shards.folder} is whole: {amounts}, {checked}."))


def _build(load: Callable[[Namespace], "Recipe"], arguments: Namespace) -> None:
    from tokenmill.runners.launch import start_engine

    options = arguments.beam_options
    with start_engine(arguments.runner, arguments.workers, options, owns_process=True) as engine:
        from tokenmill.pipelines.job import run_on

        run_on(engine, load(arguments), arguments.output, arguments.overwrite, arguments.quiet)
