from math import comb, prod

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.minhash_plain import plain_matches, plain_originals, plain_signature
from tests.kernels.test_words import TEXTS
from tokenmill.curation.kernels.minhash import count_matches, keep_in_order, signatures
from tokenmill.curation.similarity import (
    KEYS,
    MINIMA,
    RECENT,
    SKETCH_WIDTH,
    bands,
    least_matches,
)


@settings(max_examples=30)
@given(st.lists(st.none() | TEXTS, max_size=3), st.floats(0.5, 1).map(bands))
def test_signatures_agree_with_plain_python(texts, ranges):
    found = signatures(pa.array(["skipped", *texts], pa.large_string())[1:], ranges)
    assert found.tolist() == [plain_signature(text or "", ranges) for text in texts]


@pytest.mark.parametrize("words", [4, 5, 6, 100, 5000])
def test_they_agree_however_many_rounds_a_text_needs(words):
    text = " ".join(map(str, range(words)))
    assert signatures(pa.array([text]), bands(0.8)).tolist() == [plain_signature(text, bands(0.8))]


@pytest.mark.parametrize("shared", [2, 20, 200, 1000])
def test_the_estimate_has_no_bias_and_no_more_error_than_independent_hashes_give(shared):
    """Each pair is at exactly 2/3: one has `shared` shingles, and the other half as many more."""
    pairs = 300
    words = [[f"{pair}x{n}" for n in range(shared * 3 // 2 + 4)] for pair in range(pairs)]
    ours, theirs = (
        signatures(pa.array([" ".join(each[:stop]) for each in words]), bands(0.8)).view(np.int64)
        for stop in (shared + 4, None)
    )
    rows = np.arange(pairs)
    matches = count_matches(ours[:, KEYS:].copy(), rows, theirs[:, KEYS:].copy(), rows)
    chance = 2 / 3 + 1 / 3 / 16
    assert matches.mean() == pytest.approx(MINIMA * chance, abs=2)
    assert matches.std() < (MINIMA * chance * (1 - chance)) ** 0.5
    assert (ours == theirs)[:, :20].mean() == pytest.approx((2 / 3) ** 8, abs=0.01)


def chance_of_passing(similarity, threshold):
    each, counts = similarity + (1 - similarity) / 16, range(least_matches(threshold), MINIMA + 1)
    return sum(comb(MINIMA, n) * each**n * (1 - each) ** (MINIMA - n) for n in counts)


def test_a_pair_well_off_the_threshold_is_all_but_never_misjudged():
    assert chance_of_passing(0.65, 0.8) < 1e-12
    assert chance_of_passing(0.9, 0.8) > 1 - 1e-10


@given(st.floats(0.5, 1))
def test_the_bands_find_nearly_all_pairs_at_the_threshold(threshold):
    assert len(set(ranges := bands(threshold))) == KEYS
    assert all(0 <= start < stop <= MINIMA for start, stop in ranges)
    assert prod(1 - threshold ** (stop - start) for start, stop in ranges[:20]) < 0.03


def random_sketches(rng, rows, kinds):
    """Sketches of one kind differ in about a tenth of their places."""
    places = rng.integers(0, 256, (kinds, 8 * SKETCH_WIDTH), np.uint8)[rng.integers(0, kinds, rows)]
    noise = rng.integers(0, 256, places.shape, np.uint8)
    return np.where(rng.random(places.shape) < 0.05, noise, places).view(np.int64)


def check_sketches(rng, rows):
    """Compare both kernels with their references. `keep_in_order` is stopped and continued."""
    sketches = random_sketches(rng, rows, kinds=rng.integers(1, 4 * rows + 2))
    sketches[:1] = ~sketches[-1:]
    ours, theirs = np.arange(rows), np.arange(rows)[::-1].copy()
    expected = list(map(plain_matches, sketches, sketches[::-1]))
    assert count_matches(sketches, ours, sketches, theirs).tolist() == expected

    positions, cut = np.cumsum(rng.integers(1, 3, rows)), rng.integers(rows + 1)
    similar = np.where(rng.random((rows, 3)) < 0.1, rng.integers(0, 2 * rows + 1, (rows, 3)), -1)
    similar = np.sort(similar)[:, ::-1].copy()
    least = rng.integers(450, 470)
    first = keep_in_order(
        positions[:cut], similar[:cut], sketches[:cut], ours[:0], sketches[:0], least
    )
    kept = np.flatnonzero(first == positions[:cut])
    so_far = positions[kept], sketches[kept[-RECENT:]]
    second = keep_in_order(positions[cut:], similar[cut:], sketches[cut:], *so_far, least)
    assert [*first, *second] == plain_originals(positions, similar, sketches, least)


@settings(max_examples=30)
@given(st.integers(0), st.integers(0, 20))
def test_comparing_sketches_agrees_with_plain_python(seed, rows):
    check_sketches(np.random.default_rng(seed), rows)


def test_only_the_recent_sketches_are_compared():
    sketches = np.random.default_rng(0).integers(0, 2**63, (RECENT + 3, SKETCH_WIDTH))
    sketches[-2:] = sketches[[1, 0]]
    rows, none = np.arange(len(sketches)), np.full((len(sketches), 1), -1)
    found = keep_in_order(rows, none, sketches, rows[:0], sketches[:0], MINIMA)
    assert found[-2:].tolist() == [1, RECENT + 2]
