"""What a step records of the rows that break its limits."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.curation.support import cleaned
from tokenmill.curation.step import Limit, drop_by_limits


def recorded(count, limits, languages=None):
    """Give each dropped row's reason and details, by its number."""
    batch = drop_by_limits(cleaned([], ["text"] * count), limits, languages)
    found = {}
    for drops in batch.trail.drops:
        for row in drops.rows.to_pylist():
            number = row.pop("__row__")
            known = {k.removeprefix("measured."): v for k, v in row.items() if v is not None}
            found[number] = drops.reason, known
    assert batch.values("__row__") == [row for row in range(count) if row not in found]
    return found


def test_a_row_gets_the_first_limit_that_it_breaks_and_only_the_end_that_it_passed():
    limits = {
        "words": Limit(np.array([3, 50, 50, 900, 100]), least=50, most=100),
        "share": Limit(np.array([0.9, 2 / 3, np.nan, 0.9, 0.5]), most=0.5),
    }
    assert recorded(5, limits) == {
        0: ("words", {"value": 3, "least": 50}),
        1: ("share", {"value": 0.6667, "most": 0.5}),
        3: ("words", {"value": 900, "most": 100}),
    }


def test_ends_may_differ_by_row_and_a_rule_may_have_no_measure():
    limits = {
        "braces": Limit(fails=np.array([True, False, False, False])),
        "score": Limit(
            np.array([0.1, 0.4, 0.4, 0.9]),
            least=np.array([0.5, 0.5, np.nan, 0.5]),
            fails=np.array([False, False, False, True]),
        ),
    }
    assert recorded(4, limits, ["en", "de", "fr", "hi"]) == {
        0: ("braces", {"language": "en"}),
        1: ("score", {"value": 0.4, "least": 0.5, "language": "de"}),
        3: ("score", {"value": 0.9, "language": "hi"}),
    }


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.floats(0, 1), st.lists(st.floats(-2e-4, 2e-4), min_size=1, max_size=8))
def test_a_recorded_value_never_seems_to_meet_its_limit(end, offsets):
    values = end + np.array(offsets)
    found = recorded(len(values), {"score": Limit(values, least=end, most=end)})
    assert set(found) == set(np.flatnonzero(values != end))
    for row, (_, known) in found.items():
        assert abs(known["value"] - values[row]) < 1e-4
        assert known["value"] < known["least"] if values[row] < end else known["value"] > end
