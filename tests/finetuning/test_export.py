import json

import numpy as np
import pytest
from pyarrow import parquet

from tests.finetuning.support import masked
from tests.support.datasets import build_from_ids
from tokenmill.cli.main import main

# The answer is 12 13 2. Since 2.2, NeMo's mask says whether the next token is a target.
EXAMPLES = [([10, 11, 12, 13, 2], [0, 0, 1, 1, 1]), ([20, 21], [1, 1])]


def export(*arguments):
    return main(["export", *map(str, arguments)])


def read_packs(path):
    if path.suffix == ".npy":
        return np.load(path, allow_pickle=True).tolist()
    return parquet.read_table(path).to_pylist()


@pytest.fixture
def packed(tmp_path):
    return masked(tmp_path, EXAMPLES, pack={"length": 8})


@pytest.mark.parametrize(
    ("switch", "mask"), [([], [0, 1, 1, 1, 0, 1, 0]), (["--unshifted-mask"], [0, 0, 1, 1, 1, 1, 1])]
)
@pytest.mark.parametrize("suffix", ["npy", "parquet"])
def test_nemo_packs(packed, tmp_path, suffix, switch, mask):
    path = tmp_path / f"nemo/training.{suffix}"
    assert export(packed, "--format", f"nemo-{suffix}", "--output", path, *switch) == 0
    (pack,) = read_packs(path)
    assert pack == {
        "input_ids": [10, 11, 12, 13, 2, 20, 21],
        "loss_mask": mask,
        "seq_start_id": [0, 5],
    }
    assert type(pack["seq_start_id"]) is list


def test_splits_share_their_metadata(packed, tmp_path):
    other = masked(tmp_path / "x", EXAMPLES[:1] * 2, pack={"length": 8}).rename(
        tmp_path / "validation"
    )
    assert export(packed, other, "--format", "nemo-npy", "--output", tmp_path / "nemo") == 0
    assert len(read_packs(tmp_path / "nemo/validation.npy")) == 2
    keys = ["max_samples_per_bin", "dataset_max_seqlen", "min_packed_seqlen", "pack_size"]
    metadata = json.loads((tmp_path / "nemo/8_metadata.jsonl").read_text())
    assert [[split[key] for key in keys] for split in metadata] == [[2, 4, 5, 8], [1, 4, 4, 8]]


def test_an_export_is_redone_only_when_needed_and_replaces_only_its_own_files(
    packed, tmp_path, capsys
):
    path = tmp_path / "nemo/out.npy"
    arguments = [packed, "--format", "nemo-npy", "--output", path.parent]
    export(*arguments)
    written = path.stat().st_mtime_ns
    export(*arguments)
    assert path.stat().st_mtime_ns == written
    export(*arguments, "--unshifted-mask")
    assert read_packs(path)[0]["loss_mask"][1] == 0

    path.write_text("edited")
    assert (export(*arguments), path.read_text()) == (1, "edited")
    (mine := tmp_path / "mine.npy").write_text("mine")
    assert export(packed, "--format", "nemo-npy", "--output", mine, "--overwrite") == 1
    assert "not written by tokenmill" in capsys.readouterr().err
    assert mine.read_text() == "mine"


def test_a_format_that_would_lose_something_is_refused(packed, tmp_path, capsys):
    text = build_from_ids(tmp_path / "text", [[1, 2]])
    assert export(packed, "--format", "megatron", "--output", tmp_path / "m") == 2
    assert export(text, "--format", "nemo-npy", "--output", tmp_path / "n") == 2
    errors = capsys.readouterr().err
    assert "no place for masks" in errors
    assert "is not packed" in errors


@pytest.fixture
def other(tmp_path):
    return masked(tmp_path / "x", EXAMPLES[:1] * 2, pack={"length": 8}).rename(tmp_path / "val")


@pytest.mark.parametrize("format_", ["nemo-npy", "nemo-parquet"])
def test_a_second_export_joins_the_first_ones_metadata(packed, other, tmp_path, format_):
    def metadata_after(folder, *datasets):
        assert export(*datasets, "--format", format_, "--output", tmp_path / folder) == 0
        return json.loads((tmp_path / folder / "8_metadata.jsonl").read_text())

    both = metadata_after("together", packed, other)
    longer = masked(tmp_path / "y", EXAMPLES, pack={"length": 16}).rename(tmp_path / "long")
    steps = [metadata_after("apart", each) for each in (packed, longer, other, packed)]
    assert steps == [both[:1], both[:1], both, both]

    changed = masked(tmp_path / "z", EXAMPLES, pack={"length": 8}).rename(tmp_path / "z/val")
    assert metadata_after("apart", changed) == [both[0]] * 2
    next((tmp_path / "apart").glob("val.*")).unlink()
    assert metadata_after("apart", packed) == both[:1]


def test_packs_whose_entry_was_not_recorded_must_be_exported_too(packed, other, tmp_path, capsys):
    arguments = ["--format", "nemo-npy", "--output", folder := tmp_path / "nemo"]
    export(packed, *arguments)
    record = json.loads((path := folder / ".tokenmill-export.json").read_text())
    path.write_text(json.dumps({name: written[:2] for name, written in record.items()}))

    assert export(other, *arguments) == 1
    assert "would lose its entries for 'out.npy'" in capsys.readouterr().err
    assert export(packed, other, *arguments) == 0
    assert len(json.loads((folder / "8_metadata.jsonl").read_text())) == 2
