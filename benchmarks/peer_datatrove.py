"""The same job in datatrove, in an environment of its own, since it needs tokenizers 0.x.

Usage: python -m benchmarks.peer_datatrove INPUT_FOLDER TOKENIZER_JSON OUTPUT_FOLDER
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    inputs, tokenizer, output = sys.argv[1:]
    write = DocumentTokenizer(
        f"{output}/tokens", tokenizer, eos_token="<|endoftext|>", shuffle_documents=False
    )
    steps = [JsonlReader(inputs), write]
    LocalPipelineExecutor(steps, tasks=20, workers=2, logging_dir=f"{output}/logs").run()
