import numpy as np
import pytest

from tests.support.corpora import MEGATRON_TYPES, write_megatron
from tests.support.datasets import build, documents
from tests.with_transformers.test_models import megatron  # noqa: F401
from tokenmill import TokenmillError

WRITTEN = [[[1, 2, 3], [4], [127, 0]], [[9]], [[5, 6], [7, 8]]]
JOINED = [[1, 2, 3, 4, 127, 0], [9], [5, 6, 7, 8]]


def builder_for(megatron, prefix, dtype, **options):
    return megatron.IndexedDatasetBuilder(f"{prefix}.bin", np.dtype(dtype).type, **options)


def write(megatron, prefix, dtype):
    builder = builder_for(megatron, prefix, dtype)
    for document, ids in zip(WRITTEN, JOINED, strict=True):
        builder.add_document(np.array(ids), list(map(len, document)))
    builder.finalize(f"{prefix}.idx")
    return f"{prefix}.idx"


@pytest.mark.parametrize("dtype", MEGATRON_TYPES)
def test_what_megatron_wrote_is_imported(megatron, tmp_path, dtype):
    index = write(megatron, tmp_path / "theirs", dtype)
    assert documents(build(tmp_path / "out", index, tokenizer=None)) == JOINED
    write_megatron(tmp_path / "ours", WRITTEN, dtype)  # The other tests rely on this writer.
    for suffix in ("bin", "idx"):
        ours, theirs = (tmp_path / f"{name}.{suffix}" for name in ("ours", "theirs"))
        assert ours.read_bytes() == theirs.read_bytes()


def test_what_megatron_merged_is_imported(megatron, tmp_path):
    write(megatron, tmp_path / "part", "int32")
    builder = builder_for(megatron, tmp_path / "merged", "int32")
    for _ in range(2):
        builder.add_index(f"{tmp_path}/part")
    builder.finalize(f"{tmp_path}/merged.idx")
    source = {"path": tmp_path / "merged", "format": "megatron"}
    assert documents(build(tmp_path / "out", source, tokenizer=None)) == JOINED * 2


def test_a_multimodal_pair_is_refused(megatron, tmp_path):
    builder = builder_for(megatron, tmp_path / "a", "int32", multimodal=True)
    builder.add_document(np.array([1, 2, 3]), [2, 1], modes=[0, 1])
    builder.finalize(f"{tmp_path}/a.idx")
    with pytest.raises(TokenmillError, match="is multimodal"):
        build(tmp_path / "out", tmp_path / "a.idx", tokenizer=None)
