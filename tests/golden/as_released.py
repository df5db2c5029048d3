"""Compare an output with one of the first release, which recorded no steps and no dropped rows."""

import hashlib
import json
from pathlib import Path

import msgspec
from xxhash import xxh3_128_hexdigest

from tests.support.datasets import contents


def contents_as_released(output):
    """Give `contents` as it would be without those records. Every other byte still counts."""
    found = {name: digest for name, digest in contents(output).items() if "dropped-" not in name}
    for path in Path(output).rglob("index.json"):
        folder, index = path.parent.relative_to(output), json.loads(path.read_bytes())
        inputs = json.loads((path.parent / index["tokenmill"]["inputs"]).read_bytes())
        del found[str(folder / index["tokenmill"]["inputs"])]
        inputs.pop("dropped", None)
        for source in inputs["sources"]:
            source.pop("steps", None)
        data = msgspec.json.encode(inputs)
        index["tokenmill"]["inputs"] = name = f"inputs-{xxh3_128_hexdigest(data)}.json"
        index["updated_at"] = xxh3_128_hexdigest(msgspec.json.encode(index | {"updated_at": None}))
        for file, text in {name: data, "index.json": msgspec.json.encode(index)}.items():
            found[str(folder / file)] = hashlib.sha256(text).hexdigest()
    return found
