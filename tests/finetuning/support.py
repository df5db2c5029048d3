import numpy as np

from tests.support.datasets import build, write_jsonl
from tests.support.manual import format_reader

CHAT = (
    "{% for m in messages %}<|end|>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|end|>assistant: {% endif %}"
)


def built(folder, rows, source, **settings):
    """A dataset from these rows and one source's keys."""
    return build(
        folder / "out", {"path": write_jsonl(folder / "in.jsonl", rows), **source}, **settings
    )


def masked(folder, examples, **settings):
    """A dataset from (ids, mask) pairs."""
    rows = [{"ids": ids, "mask": mask} for ids, mask in examples]
    return built(
        folder, rows, {"input_ids": "ids", "loss_mask": "mask"}, tokenizer=None, **settings
    )


def stored_packs(folder):
    """Lists of (ids, mask), as the manual says to read them. An unpacked example stands alone."""
    packs = []
    for arrays in format_reader.read_chunks(folder):
        tokens, offsets = arrays["tokens"], arrays["header"][1:]
        cuts = (offsets[1:-1] - offsets[0]) // tokens.itemsize
        mask = np.unpackbits(arrays["mask"], count=len(tokens), bitorder="little")
        pairs = zip(np.split(tokens, cuts), np.split(mask, cuts), strict=True)
        examples = [(ids.tolist(), marks.tolist()) for ids, marks in pairs]
        starts = arrays.get("packs", range(len(examples) + 1))
        packs += [examples[starts[n] : starts[n + 1]] for n in range(len(starts) - 1)]
    return packs


def stored_examples(folder):
    return [example for pack in stored_packs(folder) for example in pack]


def numbered(lengths, first=1):
    """Examples whose ids are all different. Each trains on its second half."""
    examples = []
    for length in lengths:
        mask = [int(at >= length // 2) for at in range(length)]
        examples.append((list(range(first, first + length)), mask))
        first += length
    return examples


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value
