"""datatrove's n-gram filter, in an environment of its own. It prints what it dropped, as JSON.

Usage: python -m benchmarks.peer_contamination TEXTS_JSON
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from datatrove.data import Document
from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter, NGramsDecontIndexer

if __name__ == "__main__":
    given, config = json.loads(Path(sys.argv[1]).read_text()), NGramsDecontConfig(n_grams=13)
    with tempfile.TemporaryDirectory() as folder:
        NGramsDecontIndexer._requires_dependencies = []  # lighteval only fetches its own tasks.
        indexer = NGramsDecontIndexer(folder, config=config)
        hashes = [each for item in given["items"] for each in indexer.compute_hashes(item)]
        np.array(hashes, config.hash_config.np_descr).tofile(f"{folder}/evals.index.hashes")
        step = NGramsDecontFilter(folder, config)
        step.filter(Document("This loads the index.", "warm-up"))
    started = time.process_time()
    kept = [step.filter(Document(text, "")) is True for text in given["texts"]]
    print(json.dumps({"seconds": time.process_time() - started, "kept": kept}))
