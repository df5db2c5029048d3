"""A small crawl in which the fate of every page is known, and the reference recipe for it."""

import json
from random import Random

import yaml

from tests.curation.tiny_models import model_bytes
from tests.support.crawls import crawl_records, write_crawl
from tests.support.datasets import SMALL_TOKENIZER, write_jsonl
from tests.support.manual import ROOT

_PEOPLE = ["miller", "teacher", "sailor", "farmer", "doctor", "painter", "driver", "baker"]
_DEEDS = ["carried", "watched", "mended", "counted", "found", "borrowed", "painted", "opened"]
_LOOKS = ["heavy", "yellow", "broken", "narrow", "ancient", "simple", "wooden", "little"]
_THINGS = ["basket", "window", "letter", "wagon", "garden", "bridge", "ladder", "table"]
_PLACES = ["river", "market", "school", "harbour", "forest", "station", "village", "castle"]
_FRENCH = (
    "Le meunier descend chaque matin vers la rivière avec son âne, puis il revient au village "
    "pour vendre sa farine aux boulangers qui attendent devant la porte de leur boutique."
)


def prose(seed):
    """Each word of a list comes once in a place, so that no rule finds the text repetitive."""
    rng, kinds = Random(seed), (_PEOPLE, _DEEDS, _LOOKS, _THINGS, _PLACES, _LOOKS, _PLACES)
    choices = zip(*(rng.sample(words, len(words)) for words in kinds), strict=True)
    sentence = "The {} {} that {} {} by the {} with {} {} people."
    return " ".join(sentence.format(*words) for words in choices)


def write_lists(folder, recipe, **entries):
    """Write each list that this shipped recipe names, with one entry."""
    (source,) = shipped(recipe)["datasets"]["web"]["sources"]
    (folder / "lists").mkdir(exist_ok=True)
    for key, path in source["clean"][0]["url_filter"].items():
        (folder / path).write_text(entries.get(key, "unused.test") + "\n")


def write_language_model(folder):
    english = {word for seed in range(20) for word in prose(seed).split()} | {"went", "to", "he"}
    (folder / "lid.176.bin").write_bytes(
        model_bytes({"en": " ".join(sorted(english)), "fr": _FRENCH})
    )


def shipped(name):
    return yaml.safe_load((ROOT / f"recipes/{name}.yaml").read_text())


def write_inputs(folder):
    """Give the texts that must be stored, and the reason for each dropped page by file and row."""
    kept, quoted = [prose(seed) for seed in range(12)], prose(12)
    mailed = prose(13) + " Write to {} about all of it."
    first = [
        *kept[:6],
        _FRENCH,
        "The miller went to the river and he did not come back for a week.",
    ]
    second = [kept[0] + " The end.", *kept[6:], quoted, mailed.format("anna@mill.org"), prose(14)]
    for name, texts in {"a": first, "b": second}.items():
        write_crawl(folder / f"crawl/{name}.warc.gz", crawl_records(texts))
    (folder / "warc.paths").write_text("crawl/a.warc.gz\ncrawl/b.warc.gz\n")
    write_lists(folder, "fineweb", urls="example.org/9")
    write_language_model(folder)
    write_jsonl(folder / "evals.jsonl", [{"text": " ".join(quoted.upper().split()[5:25])}])
    fates = {("a", 6): "language", ("a", 7): "gopher", ("b", 0): "near", ("b", 7): "contaminated"}
    fates["b", 9] = "url"
    dropped = {(f"crawl/{name}.warc.gz", 3 * page + 3): why for (name, page), why in fates.items()}
    return [*kept, mailed.format("email@example.com")], dropped


def write_recipe(path, inputs, **keys):
    """Point `fineweb.yaml` at these inputs."""
    recipe = shipped("fineweb")
    recipe["datasets"]["evals"]["sources"] = [{"path": f"{inputs}/evals.jsonl"}]
    (source,) = recipe["datasets"]["web"]["sources"]
    source |= {"path": f"{inputs}/warc.paths", "files_under": str(inputs)}
    lists = source["clean"][0]["url_filter"]
    lists |= {key: f"{inputs}/{name}" for key, name in lists.items()}
    recipe["datasets"]["web"]["clean"][0]["language"]["model"] = f"{inputs}/lid.176.bin"
    path.write_text(json.dumps(recipe | {"tokenizer": str(SMALL_TOKENIZER), **keys}))
    return path
