"""The search for shared runs agrees with plain Python, on any Unicode."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.overlaps import PIECES, compare_with_reference

TEXTS = st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), max_size=24).map("".join)


@given(st.lists(TEXTS, max_size=5), st.randoms(use_true_random=True))
def test_the_kernel_agrees_with_plain_python(texts, rng):
    compare_with_reference(pa.array(texts, pa.large_string()), rng)
