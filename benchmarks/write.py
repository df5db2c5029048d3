"""The whole `tokenmill tokenize` command against its peers."""

import sys

from huggingface_hub import hf_hub_download

from benchmarks.corpus import corpus
from benchmarks.measure import GPT2, WORK, in_turn, python, table, tokenize


def main(rounds=5):
    inputs, output = corpus(), WORK / "output"
    tokenizer = hf_hub_download(GPT2, "tokenizer.json")
    commands = {
        "bare loop": python("benchmarks.peers", "bare", inputs, tokenizer, output),
        "tokenmill": tokenize(inputs, output),
        "litdata `optimize`": python("benchmarks.peers", "litdata", inputs, tokenizer, output),
    }
    costs = in_turn(commands, output, rounds)
    limit = costs["bare loop"].seconds
    table(
        ["Whole command, 2 workers", "Seconds", "Against the bare loop", "Largest process"],
        [
            [
                name,
                f"{cost.seconds:.1f}",
                f"{cost.seconds / limit:.2f}x",
                f"{cost.megabytes:.0f} MB",
            ]
            for name, cost in costs.items()
        ],
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
