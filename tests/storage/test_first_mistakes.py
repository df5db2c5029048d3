"""What a newcomer is told after giving the right thing to the wrong place."""

import pytest

from tests.support.datasets import build_from_ids
from tokenmill import TokenmillError, open_dataset
from tokenmill.cli import commands
from tokenmill.cli.arguments import about_unknown_option, build_parser
from tokenmill.runners.engine import parse_options


def test_a_path_that_is_no_dataset(tmp_path):
    build_from_ids(tmp_path / "web", [[1, 2]])
    (tmp_path / "a.jsonl").touch()
    advice = {"": "inside it: 'web'", "none": "no such folder", "a.jsonl": "It is a file"}
    for name, expected in advice.items():
        with pytest.raises(TokenmillError, match=expected):
            open_dataset(tmp_path / name)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("tokenize recipe.yaml --output out", "use `tokenmill run"),
        ("preview rows.jsonl.zst", "use `tokenmill tokenize"),
    ],
)
def test_a_recipe_and_data_are_told_apart(line, advice):
    arguments = build_parser().parse_args(line.split())
    with pytest.raises(TokenmillError, match=advice):
        getattr(commands, arguments.command)(arguments)


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ("--shufle", "Did you mean --shuffle?"),
        ("--chunk_tokens=9", "Did you mean --chunk-tokens?"),
        ("--max-length=9", "belongs in a recipe"),
    ],
)
def test_an_unknown_option(option, advice):
    arguments, others = build_parser().parse_known_args(["tokenize", "in", "--output=out", option])
    with pytest.raises(TokenmillError) as refusal:
        parse_options(others)
    assert advice in about_unknown_option(str(refusal.value), arguments)
