"""What the record of dropped rows costs: `python -m benchmarks.dropped [MILLIONS_OF_ROWS]`."""

import json
import shutil
import sys

from benchmarks.measure import WORK, cost_of, python, table, tokenizer_file

_CASES = {
    "A sample of 1%": ({"sample": 0.01}, {}, lambda n: f"Row {n}\n"),
    "A sample of 50%": ({"sample": 0.5}, {}, lambda n: f"Row {n}\n"),
    "Each row four times, with dedup": ({}, {"dedup": True}, lambda n: f"Row {n // 4}\n"),
    "Blank lines, 20 for each row": ({}, {}, lambda n: "\n" * 20 if n else "Row\n"),
}


def _measured(folder, rows, source, settings, line):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with (folder / "in.txt").open("w") as file:
        file.writelines(map(line, range(rows)))
    dataset = {"sources": [{"path": "in.txt", "text_by": "line", **source}], **settings}
    recipe = {"tokenizer": tokenizer_file(), "output": "out", "datasets": {"data": dataset}}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    cost = cost_of(python("tokenmill", "run", folder / "recipe.yaml", "--workers", 2))
    index = json.loads((folder / "out/data/index.json").read_text())
    dropped = sum(index["tokenmill"]["ledger"]["dropped"].values())
    sizes = [path.stat().st_size for path in folder.glob("out/data/dropped-*")]
    shutil.rmtree(folder)
    per_row = f"{sum(sizes) / dropped:.3f}"
    return f"{dropped:,}", len(sizes), per_row, f"{cost.seconds:.1f}", f"{cost.megabytes:.0f}"


def main(millions=2.0):
    sizes = round(millions * 1e5), round(millions * 1e6)
    table(
        ["Input", "Dropped rows", "Files", "Bytes a dropped row", "Seconds", "Peak MB"],
        [
            (label, *_measured(WORK / "dropped", rows, *case))
            for label, case in _CASES.items()
            for rows in sizes
        ],
    )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
